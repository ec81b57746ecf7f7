# The paper's domain-agnostic step. 30 epochs of 10 views make its 300 passes over the images.
size: 512
patch: 16
views: 10
resize: bicubic
codec: compact
