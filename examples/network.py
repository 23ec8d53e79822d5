"""pathal run --learner examples/network.py:create_unet --strategy random,shal"""

import segmentation_models_pytorch as smp


def create_unet(class_count):
    return smp.Unet("resnet18", encoder_weights=None, classes=class_count)
