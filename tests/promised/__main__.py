from tests.promised import DESCRIPTIONS, HOME, pinned

for describe in DESCRIPTIONS:
    lines = sorted(pinned(describe) | set(describe()))
    (HOME / f"{describe.__name__}.txt").write_text("".join(f"{line}\n" for line in lines))
