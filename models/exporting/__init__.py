"""Writing a model as an ONNX file, from the primitives that it traces to."""
