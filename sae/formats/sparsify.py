"""sparsify: `sae.safetensors` beside `cfg.json`, always per-row TopK."""

from sae.errors import UserError
from sae.formats.checkpoint_files import ForeignCheckpoint, ImportedDictionary


def read_checkpoint(checkpoint: ForeignCheckpoint) -> ImportedDictionary:
    """Convert a sparsify `checkpoint`."""
    config = checkpoint.read_config("cfg.json")
    if not config:
        raise UserError(f"{checkpoint.path} has no cfg.json beside it to state k. Copy that file there too.")
    if config.get("transcode"):
        checkpoint.raise_unsupported_feature("a transcoder's output space")
    if config.get("skip_connection"):
        checkpoint.raise_unsupported_feature("a skip connection")
    if config.get("activation", "topk") != "topk" or config.get("signed"):
        checkpoint.raise_unsupported_feature(f"the {config.get('activation', 'signed')} activation")
    k = checkpoint.validate_k(config.get("k"))
    dictionary = checkpoint.build_dictionary(
        checkpoint.pop_tensor("encoder.weight", "concepts", "dim"),
        checkpoint.pop_tensor("encoder.bias", "concepts"),
        checkpoint.pop_tensor("W_dec", "concepts", "dim"),
        checkpoint.pop_tensor("b_dec", "dim"),
        centres_input=True,
        top_k=k,
    )
    return ImportedDictionary(dictionary, "sparsify", k=k)
