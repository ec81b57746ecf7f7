description: Your own images and masks, from folders to ONNX. Set images, train and test.
vars:
  images: data/unlabelled
  train: data/train
  test: data/test
  teacher: dinov2_vitb14
  student: deit_small_patch16_224
stages:
  cache:
    run: build
    teacher: $teacher
    images: [$images, $train]
    views: 4
    codec: compact
  encoder:
    run: distill
    cache: $cache
    student: $student
  model:
    run: segment
    encoder: $encoder
    data: $train
  scores:
    run: eval
    model: $model
    data: $test
  onnx:
    run: export
    model: $model
