"""A model as one ONNX file, in fp32, fp16 or int8."""
