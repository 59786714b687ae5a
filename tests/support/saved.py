"""Models as ONNX Runtime saves them."""


def saved_by_onnxruntime(model, path, level="ORT_ENABLE_ALL"):
    """The path's suffix picks the format."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(path)
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return path
