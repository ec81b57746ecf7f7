description: The paper's F2L from Cityscapes to ACDC's night, snow, fog and rain.
extends: gta5-f2l
vars:
  acdc: data/acdc
  source: cityscapes:$cityscapes
  targets: [acdc:$acdc]
