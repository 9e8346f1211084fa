"""Recognise keys and passwords, by their names and their looks.

A secret is left out of a run's config, so a change to it goes unnoticed on resuming. An ordinary
setting must therefore not pass for one: the vaguer a name is, the more its value has to show.
"""

import functools
import re
from collections.abc import Callable, Iterator

_MARKER = re.compile(r"<[a-z]+>")
"""What a config file holds in place of a secret, of None or of a Python object."""
_PATH_OR_TAG = ("/", "./", "../", "~", "<", "[")
_WORD_OR_NUMBER = re.compile(r"[A-Za-z_ ]{,19}|\d+")
_SENTENCE = re.compile(r"([\w,.']+ ){2}")
_RANDOM_PART = re.compile(r"[A-Za-z]{20}|\d[A-Za-z]+\d|[A-Za-z]\d{5}")


def looks_random(value: str) -> bool:
    """Whether a value is one long word that was generated, unlike a name such as `sentence1`."""
    if len(value) < 12 or len(value.split()) > 1 or value.startswith(_PATH_OR_TAG):
        return False
    if re.search(r"[{}]|/[\w-]+\.[a-z]{2,7}$", value):  # a puzzle's flag, or a file's name
        return False
    return bool(_RANDOM_PART.search(value))


def is_unusual(value: str) -> bool:
    """Whether a value is more than a word, a number, a sentence, a path or a tag."""
    if len(value) < 8 or value.startswith(_PATH_OR_TAG):
        return False
    return not (_WORD_OR_NUMBER.fullmatch(value) or _SENTENCE.match(value))


def _is_no_sentence(value: str) -> bool:
    return bool(value) and not _SENTENCE.match(value)


_ORDINARY_NAME = re.compile(
    r"(.*_)?((answer|cache|public|sort|state)_key|(stop|end|[be]os|pad|sep)_token)"
)
_TESTS_BY_NAME: dict[str, Callable[[str], bool]] = {
    # These names leave no doubt, so any value counts.
    r".*(api_?keys?|passphrase)|passw(or)?d": bool,
    r".*(access|app|auth|licen[cs]e|private|secret|subscription)_?key": bool,
    r".*(access|api|auth|bearer|hf|refresh|session)_?token": bool,
    r".*(api|app|client)_?secret": bool,
    # A rubric may have a criterion `asks_for_password`.
    r".*(passw(or)?d|authorization)": _is_no_sentence,
    # A guessing game has a `secret` too, and a tokenizer an `eos_token`.
    r"(.*_)?(token|secret|auth|cookie|credentials?|pwd|pass)": is_unusual,
    # A `label_key` names a column.
    r"(.*_)?(key|sig|signature|app_?id)": looks_random,
}
_TABLE_OF_SECRETS = re.compile(r"(.*_)?(headers|auth|cookies|credentials|keys|secrets|tokens)")

# A value is matched in a lookahead, since it may hold a further name, as in `url=...?key=...`.
_NAME = r"(?P<name>[\w-]{1,64})"
_VALUE = (
    r"""(?=["']?(?:(?:Bearer|Basic|Token) )?"""
    r"""(?P<value>(?<=")[^"]{1,1024}|(?<=')[^']{1,1024}|[^\s;"']{1,1024}))"""
)
_NAMED_VALUES = [
    re.compile(rf"""[?&]{_NAME}=(?=(?P<value>[^\s&#"']{{1,1024}}))"""),  # in a URL's query
    re.compile(rf"(?<![\w?&-]){_NAME}={_VALUE}"),  # --token=VALUE or TOKEN=VALUE
    re.compile(rf"(?<!\S)--{_NAME} (?!-){_VALUE}"),  # --token VALUE
    re.compile(rf"""(?:^|["']){_NAME}["']?: ?{_VALUE}"""),  # a header, or a field in JSON
]
_VALUES_BY_PLACE = {
    "token": re.compile(r"://([^\s/:@]++)(?=[^\s/?]*@)"),  # a URL's user
    "password": re.compile(r"://[^\s/:@]*:([^\s/?]+)@"),
    "auth": re.compile(r"\bBearer ([\w.~+/=-]+)"),
    "key": re.compile(r"(?<![\w-])((?:sk|tvly|glpat|xox[abp])-[\w-]{16,})"),
    # The keys of Hugging Face, GitHub, Groq, Google, and of forkgym's own servers.
    "api_key": re.compile(
        r"(?<![\w-])((?:hf|gh[pousr]|gsk|fgkey)_[A-Za-z0-9]{30,}|github_pat_\w{30,}|AIza[\w-]{35})"
    ),
}
"""Values that have no name. Each is judged as if it had the name that it is listed under."""


def is_secret(name: str, value: str) -> bool:
    """Whether the whole value of a setting, a flag, a header or a variable is a secret."""
    test = _test_for(name)
    return test is not None and test(value) and not _MARKER.search(value)


def name_within(table: str, name: str) -> str:
    """The name to judge a table's entry by. In a table such as `headers`, any may be a key."""
    if table == "columns":  # it holds only the names of columns
        return ""
    if table == "headers_env":  # it holds the names of variables, whose values are the secrets
        return "token_env"
    if _test_for(name) or name.endswith("_env"):
        return name
    if _test_for(table) is bool and name in ("value", "default"):
        return table
    return "key" if _TABLE_OF_SECRETS.fullmatch(_snake_case(table)) else name


def secrets_in(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each secret inside a text, such as a URL or a command line."""
    for pattern in _NAMED_VALUES:
        for match in pattern.finditer(text):
            if is_secret(match["name"], match["value"]):
                yield match.span("value")
    for name, pattern in _VALUES_BY_PLACE.items():
        for match in pattern.finditer(text):
            if is_secret(name, match[1]):
                yield match.span(1)


@functools.lru_cache(1024)
def _test_for(name: str) -> Callable[[str], bool] | None:
    """The test that a value with this name must pass to be a secret, or None if it is never one."""
    name = _snake_case(name)
    if _ORDINARY_NAME.fullmatch(name):
        return None
    for pattern, test in _TESTS_BY_NAME.items():
        if re.fullmatch(pattern, name):
            return test
    return None


def _snake_case(name: str) -> str:
    """Spell `apiKey`, `X-API-Key` and `--api-key` alike."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
