"""Almost any bytes are valid Windows-1252, so only the words can show that a file is in another code page."""

import re
from collections import Counter

from longlag.data.notes import note
from longlag.errors import LonglagError

_NOT_WESTERN = re.compile("[À-ÿ]{3}|[a-z][³¹¿¾][a-z]|[¡-¿][À-ÿ][¡-¿]")
"""Accented letters in a row, or a sign among letters."""
_ALPHABETS = {
    "cp1252": "àâæçéèêëîïôœùûüÿ äöüßéõšž áéíñóúüàèòïç áàâãçéêíóôõúü àèéìòóù åäæéöø áæðéíóöøúýþ",
    "cp1250": "áčďéěíňóřšťúůýžäĺľôŕ ąćęłńóśźż áéíóöőúüű čćđšž ăâîşţ",
    "cp1254": "âçğıİîöşûü",
    "cp1257": "ąčęėįšųūž āčēģīķļņšūž",
}
"""The letters beyond ASCII that occur together in a language, for each code page."""


def check_western(name: str, text: str) -> None:
    """Refuse a text that was read as Windows-1252 and is not in it."""
    words = [word for word in text.split() if not word.isascii()]
    odd = [word for word in words if _NOT_WESTERN.search(word)]
    other = "cp1251" if len(odd) > len(words) / 3 else None
    # A few names from many languages, as in an English text, say nothing about its code page.
    if len(words) > len(re.findall(r"[^\W\d_]+", text)) / 10:
        counts = Counter(char for word in words for char in word if not char.isascii())
        best = min(_ALPHABETS, key=lambda page: _misfits(counts, page))
        other = other or (best if best != "cp1252" else None)
    if other:
        raise LonglagError(
            f"{name} is not in UTF-8, and as Windows-1252 it has words such as {(odd or words)[0][:30]!r}. "
            f"Save it as UTF-8, or name its encoding, as in task.encoding={other} or cp1252."
        )
    note(f"{name}, at {words[0][:30]!r}", "read as Windows-1252. For another encoding, set task.encoding")


def _misfits(counts: Counter[str], page: str) -> int:
    """How many characters, read in another code page, fall outside the alphabet that suits them best."""
    read = [(char.encode("cp1252").decode(page, "replace"), count) for char, count in counts.items()]
    letters = [(char, count) for char, count in read if char.lower() != char.upper() or char == "\ufffd"]
    return min(
        sum(count for char, count in letters if char not in alphabet + alphabet.upper())
        for alphabet in _ALPHABETS[page].split()
    )
