"""The learners that train a neural network on images: U-Net++ and ResNet."""
