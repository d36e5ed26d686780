"""Users' names and numbers as C."""

import re
from collections.abc import Iterable

from npufit.graph.lineage import Names

# Of C and C++, and what their libraries and compilers define in small letters.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t
    char16_t char32_t class co_await co_return co_yield compl complex concept const const_cast
    consteval constexpr constinit continue decltype default delete do double dynamic_cast else enum
    errno explicit export extern false float for friend goto i386 if imaginary inline int linux long
    mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast stderr stdin stdout struct switch template this thread_local throw
    true try typedef typeid typename typeof union unix unsigned using virtual void volatile while
    xor xor_eq""".split()  # noqa: SIM905
)
_MOST_LETTERS = 48


def identifier(name: str, kind: str) -> str:
    """In small letters. `kind` goes before a name that C does not take by itself."""
    stem = re.sub(r"[^a-z0-9]+", "_", name.lower())[-_MOST_LETTERS:].strip("_")
    plain = stem[:1].isalpha() and stem not in _RESERVED and not stem.endswith("_t")
    return stem if plain else f"{kind}_{stem}".strip("_") + "_" * stem.endswith("_t")


def identifiers(names: Iterable[str], kind: str) -> list[str]:
    """All unlike, also with the endings that a tensor of changing shape adds."""
    taken = Names()
    stems = (re.sub(r"_(shape|rank)$", r"\1", identifier(name, kind)) for name in names)
    return [taken.fresh(stem) for stem in stems]


def string(text: str) -> str:
    """In ASCII, which no compiler's settings can change. "??" would start a trigraph."""
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'


def comment(text: str) -> str:
    """What cannot end a comment, nor join two lines."""
    return "".join(char if char.isprintable() and char not in "*\\?`" else "_" for char in text)


def numbers(values: Iterable[object]) -> str:
    """An initialiser. C99 has no empty one."""
    return "{" + (", ".join(map(str, values)) or "0") + "}"
