"""Penn Treebank tokens as the COCO caption scorer makes them (CoreNLP 3.4.1, lower case, no punctuation)."""

import re
import unicodedata
from functools import cache, lru_cache

_LETTER = r"(?:[^\W\d_²³¹¼-¾⁰-₟⅐-↏①-⓿\U00010000-\U0010ffff]|[\u0300-\u036f\u0900-\u0903\u093c\u093e-\u094e])"
_ALNUM = rf"(?:{_LETTER}|\d)"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_PART = rf"(?:[dol]['’‘`]{_ALNUM})?{_ALNUM}+"
_COMPOUND = rf"{_PART}(?:[-_‐‑]{_PART})*"
_INITIALS = r"[a-z](?:\.[a-z])*"
_CLITIC = r"['’](?:[msd]|re|ve|ll)"
_SLASHED = r"[a-z0-9]+(?:-[a-z]+){0,2}"

# Abbreviations keep their period. Some that are also plain words do so only with a capital.
_ABBREVIATIONS = (
    "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri ala ariz calif colo conn ct dak "
    "fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt wis wisc wyo inc co cos corp pty pte ltd "
    "plc bancorp bhd assn univ intl sys tel est ext sq jr sr bros ph.d ed.d blvd rd esq etc al seq bldg rt mr mrs ms "
    "dr drs prof profs sen sens rep reps atty attys lt col gen messrs gov govs adm rev maj sgt cpl pvt capt st ste ave "
    "pres lieut hon brig cmdr comdr pfc spc supt supts det mt ft adj adv asst assoc ens insp mlle mme msgr sfc vs alex "
    "wm jos cie cf treas invt elec natl mfg mtg dept"
)
_CAPITALIZED = "Ark Az Del Ill La Mass Miss Ore Pa Tex Wash"

# The longest match wins, and the earlier rule on a tie. Text after a group named `token` counts towards the
# length but is left for the next token. A space stands for the end of the chunk.
_RULES = (
    r"c\+\+|[cf]#",
    r"(?P<token>can(?=not)|gon(?=na)|wan(?=na)|got(?=ta)|lem(?=me)|gim(?=me))(?:not|na|ta|me)",
    r"(?P<token>'t)(?:is|was)",
    r"</?[a-z][\w:.-]*/?>|<[!?][a-z-][^>]*>",
    r"&(?:amp|lt|gt|quot|apos|nbsp|[mn]dash|#\d+);",
    rf"(?P<token>{_WORD}){_CLITIC}",
    r"(?P<token>[a-z]*[a-mo-z])n['’‘`]t",
    _WORD,
    r"['’](?:n['’]|em|till?|cause|[2-9]0s)|[ldj]['’]|(?:dunkin|somethin|ol)['’]",
    r"(?P<token>'n|['’]\d\d) |’n",
    rf"(?-i:[A-HJ-XZn])['’‘`]{_LETTER}{{2,}}",
    rf"{_LETTER}+[aeiouy]['’‘`](?-i:[aeiouA-Z]){_LETTER}*",
    r"cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l|o['’]o",
    rf"(?P<token>y['’]){_LETTER}",
    r"https?://[^ \"<>|()]+[^ \"<>|.!?(){},-]",
    r"(?:www\.(?:[^ \"<>|.!?(){},]+\.)+[a-z]{2,4}|(?:(?-i:[a-z#%&*+~])+\.)+(?:com|net|org|edu))"
    r"(?:/[^ \"<>|()]+[^ \"<>|.!?(){},-])?",
    r"<?[a-z0-9][^ \"<>|(){}]*@(?:[^ \"<>|(){}.]+\.)*[^ \"<>|(){}.]+>?",
    rf"@[a-z_][a-z_0-9]*|#{_LETTER}+",
    rf"(?P<token>{_CLITIC}|n['’‘`]t)[^a-z]",
    r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
    r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
    r"(?:\d{1,4}-)?\d{1,4}/\d{1,4}",
    r"-[lr][rcs]b-",
    rf"(?P<token>{_ALNUM}+(?:\.{_ALNUM}+)*\.(?:jpe?g|png|gif|bmp|pdf|txt|html?|docx?|mp3|zip))[ .?!,]",
    rf"{_SLASHED}(?:\\?/{_SLASHED}){{1,2}}",
    r"(?-i:[A-Z]*)\$",
    rf"(?:{'|'.join(map(re.escape, _ABBREVIATIONS.split()))})\.",
    rf"(?=(?-i:[A-Z]))(?:{'|'.join(_CAPITALIZED.split())})\.",
    rf"{_INITIALS}\.",
    rf"(?P<token>(?:{_WORD}|{_COMPOUND})\.)[,;:]",
    r"[a-z0-9][a-z0-9.,]*(?:-(?:[a-z](?:\.[a-z])+\.|[a-z0-9]+))+",
    _COMPOUND,
    r"(?-i:[A-Z]+(?:(?:[+&]|&amp;)[A-Z]+)+)",
    r"(?P<token>[<>]?[:;=][-o*']?(?-i:[()DPdpO\\{@|\[\]]))[^a-z0-9]",
    r"[-^x=~<>']_[-^x=~<>']",
    r"''|[`‘’“”«»‹›„‚]{1,2}|-+|\.{3,}|[?!]+|\*+|_+|#+|@+|<<|>>|[²³¹⁰⁴-⁹]+|[₀-₉]+",
    r"[^ ]",
)

_SPELLINGS = {
    **{"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"},
    **{"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"},
    **{"£": "#", "€": "$", "¤": "$", "¢": "cents", "&lt;": "<", "&gt;": ">"},
}
_QUOTES = str.maketrans({"‘": "`", "’": "'", "“": "``", "”": "''", "«": "``", "»": "''", "‹": "`", "›": "'"})
_DROPPED = re.compile(
    r"''?|``?|[\".?!,:;…‐-―]|-{1,4}|\.{3,}|&(?:quot|apos|nbsp|[mn]dash);"
    r"|[\x00-\x1f\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u20a1-\u20a3\u20a5-\u20ff\u2150-\u2152\u215f-\u2182"
    r"\u3003\u3004\u3008-\u3011\ud800-\uf8ff\ufe00-\ufe6f\ufeff\ufff0-\U0010ffff]"
)
_BEFORE_NUMBER = re.compile(r"(?:ca|figs?|prop|nos?|art|pp|op)\.", re.IGNORECASE)
_SENTENCE_STARTS = (
    "A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More Mr. Ms. Now "
    "Once One Other Our She Since So Some Such That The Their Then There These They This We What When While Yet You"
)
_STARTS_SENTENCE = frozenset(_SENTENCE_STARTS.split()) | frozenset(_SENTENCE_STARTS.upper().split())
_MIXED_FRACTION = re.compile(r"[0-9]{1,4} [0-9]{1,4}/[0-9]{1,4}(?![\w/])")
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han. As one token, a sentence in them would match only its exact copy.
_UNSPACED_CHARACTER = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f]"
)
_UNSPACED_PUNCTUATION = re.compile("[、。，．！？：；・་།။។]")
_CHUNK = re.compile(r"\S{1,500}")  # Matching is quadratic in a chunk's length, so longer runs are cut.


def tokenize(text: str) -> list[str]:
    """Split a caption into lower-case tokens, without punctuation. A line break counts as a space.

    In scripts that do not separate words, each character is a token.
    """
    if not text.isascii():
        text = _UNSPACED_CHARACTER.sub(r" \g<0> ", _UNSPACED_PUNCTUATION.sub(" ", unicodedata.normalize("NFC", text)))
    chunks = _CHUNK.findall(text)
    tokens: list[str] = []
    # The Java tokenizer looks past a caption's end into the next caption. The caption's start is used
    # instead, so that no score depends on the order of a file.
    for previous, chunk, following in zip(["", *chunks], chunks, chunks[1:] + chunks[:1]):
        chunk_tokens = _split_chunk(chunk)
        if previous and chunk[0].isdigit():
            if _BEFORE_NUMBER.fullmatch(previous):
                tokens[-1] += "."  # "No. 5"
            elif _MIXED_FRACTION.match(f"{previous} {chunk}"):
                chunk_tokens = (f"{tokens.pop()}\N{NO-BREAK SPACE}{chunk_tokens[0]}", *chunk_tokens[1:])  # "2 1/2"
        tokens += chunk_tokens
        if following in _STARTS_SENTENCE and chunk[-1] == "." and chunk_tokens and len(chunk_tokens[-1]) == 2:
            tokens[-1] = tokens[-1].removesuffix(".")  # "Plan B. The": no initial
    return tokens


@cache
def _compile_rules() -> list[re.Pattern[str]]:
    return [re.compile(rule, re.IGNORECASE) for rule in _RULES]


@lru_cache(maxsize=1 << 17)
def _split_chunk(chunk: str) -> tuple[str, ...]:
    """Tokenize a run of characters without spaces."""
    lower = chunk.lower()
    if chunk.isascii() and chunk.isalpha() and lower not in ("cannot", "gonna", "wanna", "gotta", "lemme", "gimme"):
        return (lower,)
    text, start, tokens = chunk.replace("\u00ad", "") + " ", 0, []
    while start < len(text) - 1:
        match = max(filter(None, (rule.match(text, start) for rule in _compile_rules())), key=re.Match.end)
        token = match.groupdict().get("token") or match[0]
        start += len(token)
        token = _normalize_token(token.lower())
        if not _DROPPED.fullmatch(token):
            tokens.append(token)
    return tuple(tokens)


def _normalize_token(token: str) -> str:
    if token in _SPELLINGS:
        return _SPELLINGS[token]
    if re.fullmatch(rf"{_CLITIC}|n[’‘]t|\W+", token):
        token = token.translate(_QUOTES)
    return token.replace("&amp;", "&").replace("(", "-lrb-").replace(")", "-rrb-")
