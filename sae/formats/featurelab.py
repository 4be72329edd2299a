"""FeatureLab: the state dict of a ReLU dictionary on Kandinsky 2.2's image embeddings."""

from sae.formats.checkpoint_files import ForeignCheckpoint, ImportedDictionary


def read_checkpoint(checkpoint: ForeignCheckpoint) -> ImportedDictionary:
    """Convert a FeatureLab `checkpoint`."""
    encoder, bias = (
        checkpoint.pop_tensor("encoder.weight", "concepts", "dim"),
        checkpoint.pop_tensor("enc_bias", "concepts"),
    )
    decoder, decoder_bias = (
        checkpoint.pop_tensor("decoder.weight", "dim", "concepts").T,
        checkpoint.pop_tensor("dec_bias", "dim"),
    )
    # The model adds those two to its linear layers' outputs, so any biases of the layers themselves count too.
    if "encoder.bias" in checkpoint:
        bias = bias + checkpoint.pop_tensor("encoder.bias", "concepts")
    if "decoder.bias" in checkpoint:
        decoder_bias = decoder_bias + checkpoint.pop_tensor("decoder.bias", "dim")
    note = "This reader never ran on FeatureLab's real weights, so check the L0 and R²."
    return ImportedDictionary(
        checkpoint.build_dictionary(encoder, bias, decoder, decoder_bias), "FeatureLab", notes=(note,)
    )
