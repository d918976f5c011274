import tensorflow as tf


def test_devices_shows_what_a_run_would_use(cli):
    found = cli("devices", "--devices=CPU:0,CPU:1", "--json").json
    gpus = len(tf.config.list_logical_devices("GPU"))
    assert found == {
        "devices": ["CPU:0", "CPU:1"],
        "gpus": gpus,
        "all_reduce": "ReductionToOneDevice",
    }
