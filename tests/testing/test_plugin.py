def test_the_plugin_does_nothing_until_a_suite_opts_in(pytester):
    pytester.makepyfile("""
        import sys

        def test_light(request):
            assert request.config.pluginmanager.has_plugin("distdispatch")
            assert "tensorflow" not in sys.modules
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_suite_runs_on_each_device_count_and_engine(pytester):
    pytester.makepyfile("""
        import pytest

        def test_grid(dd_strategy, dd_engine, request):
            count = dd_strategy.num_replicas_in_sync
            assert request.node.name == f"test_grid[{count}dev-{dd_engine}]"

        @pytest.mark.gpu(99)
        def test_many_gpus():
            raise AssertionError
    """)
    result = pytester.runpytest_inprocess("--dd-devices=3", "-rs", "-v")
    result.assert_outcomes(passed=6, skipped=1)
    result.stdout.fnmatch_lines(["*3dev-graph*", "*needs 99 GPU*"])
    assert pytester.runpytest_inprocess("--dd-devices=0").ret == 4
