description: >-
  Your own images and masks, from folders to ONNX. The report compares the model with its teacher and
  with the same student undistilled. Set images, train and test.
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
  rival:
    run: segment
    data: $train
    variants:
      teacher: {encoder: $teacher}
      undistilled: {encoder: $student}
  scores:
    run: eval
    model: $model
    data: $test
  rival_scores:
    run: eval
    model: $rival
    data: $test
  onnx:
    run: export
    model: $model
