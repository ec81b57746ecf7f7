# The paper's task-agnostic step. 25 epochs of 4 views make its 100 passes over the images.
size: 224
patch: 14
views: 4
resize: bicubic
codec: compact
