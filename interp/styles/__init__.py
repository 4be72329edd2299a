"""Style profiles and style transfer over a workspace. Only `transfer` and `references` load torch."""
