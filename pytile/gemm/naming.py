"""The words by which a plan's name tells a GEMM's fields."""

import attrs

from pytile.gemm.settled import GemmFields, settled


def _spelt(part: object, prefix: str) -> str:
    words = [type(part).__name__.removeprefix(prefix).removesuffix("Partitioner").removesuffix("Tile")]
    kind = type(part)
    for field in attrs.fields(kind) if attrs.has(kind) else ():
        value = getattr(part, field.name)
        if value is True:
            words.append(field.name)
        elif isinstance(value, tuple):
            words.append(f"{field.name}_{'x'.join(map(str, value))}")
        elif value is not False:
            words.append(f"{field.name}_{value}")
    return "_".join(words)


def field_words(spec: GemmFields) -> list[str]:
    """Of a spec whose open fields have been chosen."""
    gemm = settled(spec)
    words = ["x".join(map(str, lengths)) for lengths in attrs.astuple(gemm.shape)]
    words += [_spelt(gemm.pipeline, "GemmPipeline"), _spelt(gemm.dealing.partitioner, "Gemm")]
    words += [name for name, value in attrs.asdict(gemm.traits).items() if value is True]
    if gemm.dealing.split_k != 1:
        words.append(f"split_k{gemm.dealing.split_k}")
    if gemm.dealing.blocks_per_cu != 1:
        words.append(f"blocks_per_cu{gemm.dealing.blocks_per_cu}")
    return words
