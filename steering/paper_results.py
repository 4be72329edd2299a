"""Published model ids and the LouvreSAE paper's results. This module imports no model library."""

KANDINSKY = "kandinsky-community/kandinsky-2-2-decoder"
KANDINSKY_REVISION = "9ae140d347fed8ce6e8bb3005dcc1f48543bb8e3"
KANDINSKY_ENCODER = "kandinsky-community/kandinsky-2-2-prior"
KANDINSKY_NORM = 42
"""The length of that encoder's embeddings, as the ratio of the paper's L2 loss to its unexplained variance implies."""
OPEN_CLIP_BIG_G = "laion/CLIP-ViT-bigG-14-laion2B-39B-b160k"
"""The model that Kandinsky's encoder is said to be a copy of."""

VGG19, VGG16 = "timm/vgg19.tv_in1k", "timm/vgg16.tv_in1k"
"""Torchvision's ImageNet weights, as safetensors."""
CLIP = "openai/clip-vit-base-patch32"

METRICS = ("vgg_style", "vgg_content", "lpips", "clip_style", "clip_content")
TABLE_1 = {
    "B-LoRA": (1.63e-4, 42.53, 0.75, 0.21, 0.18),
    "InstantStyle": (2.48e-5, 22.94, 0.64, 0.25, 0.24),
    "StyleShot": (3.74e-5, 29.17, 0.71, 0.25, 0.20),
    "FeatureLab SAE, Kandinsky 2.2": (2.18e-5, 37.32, 0.77, 0.21, 0.30),
    "LouvreSAE, Kandinsky 2.2": (1.73e-5, 35.04, 0.73, 0.27, 0.26),
}
"""`METRICS` on ArtBench10."""
TABLE_2 = {
    "B-LoRA": (660, 30),
    "InstantStyle": (None, 78),
    "StyleShot": (None, 60),
    "LouvreSAE, Kandinsky 2.2": (6, 29),
}
"""Seconds on an A100 to extract a style from 40 works, and to make one image."""
TABLE_4 = {
    0.4: (1.55e-5, 35.77, 0.7220, 0.280),
    0.5: (1.56e-5, 35.85, 0.7747, 0.273),
    0.6: (1.73e-5, 35.04, 0.7300, 0.270),
    0.7: (2.02e-5, 36.43, 0.7803, 0.253),
    0.8: (2.40e-5, 37.12, 0.7824, 0.239),
}
"""The first four `METRICS` for each presence threshold P."""
