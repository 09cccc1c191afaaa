"""A byte-level vocabulary spells a visible byte as its Latin-1 letter, and the others as the letters from U+0100 on."""

_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]

BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE)))
}
LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
