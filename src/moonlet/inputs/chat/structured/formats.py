"""The string formats of JSON Schema that a grammar enforces. Any other `format` is only an annotation.

Each regex is in Rust's syntax, and matches the usual forms of its RFC and nothing outside it.
"""

_MONTH_AND_DAY = "(0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8])"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00"
_DATE = f"(({_YEAR})-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"

_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR_AND_MINUTE})"

_DURATION_TIME = "T(nH(nM(nS)?)?|nM(nS)?|nS)"
_DURATION = f"P((nY(nM(nD)?)?|nM(nD)?|nD)({_DURATION_TIME})?|{_DURATION_TIME}|nW)".replace("n", "[0-9]+")

_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,39}[A-Za-z0-9])?"  # six of these stay within a name's 253 characters
_HOSTNAME = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_MAILBOX_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@({_LABEL}\.){{1,5}}[A-Za-z]{{2,24}}"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEXTET = "[0-9A-Fa-f]{1,4}"


def _hextets(at_least: int, at_most: int) -> str:
    if at_most == 0:
        return ""
    run = f"({_HEXTET}(:{_HEXTET}){{{max(at_least - 1, 0)},{at_most - 1}}})"
    return run if at_least else f"{run}?"


_SHORTENED_IPV6 = [f"{_hextets(before, before)}::{_hextets(0, 7 - before)}" for before in range(8)]
_IPV6 = "(" + "|".join([_hextets(8, 8), *_SHORTENED_IPV6, f"::([Ff]{{4}}:)?{_IPV4}"]) + ")"

_URI_CHARACTER = "([A-Za-z0-9._~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})"
_PATH_CHARACTER = f"({_URI_CHARACTER}|[:@])"
_AUTHORITY = rf"(({_URI_CHARACTER}|:)*@)?({_URI_CHARACTER}*|\[{_IPV6}\])(:[0-9]{{1,5}})?"
_SEGMENTS = f"(/{_PATH_CHARACTER}*)*"
_QUERY_AND_FRAGMENT = rf"(\?({_PATH_CHARACTER}|[/?])*)?(#({_PATH_CHARACTER}|[/?])*)?"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:(//{_AUTHORITY}|/?{_PATH_CHARACTER}+)?{_SEGMENTS}{_QUERY_AND_FRAGMENT}"
_RELATIVE_URI = f"(//{_AUTHORITY}|({_URI_CHARACTER}|@)*){_SEGMENTS}{_QUERY_AND_FRAGMENT}"

_JSON_POINTER = "(/([^~/]|~[01])*)*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE_URI}",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "json-pointer": _JSON_POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_JSON_POINTER})",
}
