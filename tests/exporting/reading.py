"""What a SavedModel's files hold."""

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2


def stored_shapes(folder):
    stored = tf.train.list_variables(str(folder / "variables/variables"))
    return sorted(shape for name, shape in stored if name != "_CHECKPOINTABLE_OBJECT_GRAPH")


def nodes_of(folder):
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    graph = saved.meta_graphs[0].graph_def
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
