"""The real models, and what every model is given. Both environments import this."""

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "How deep is the lake?"
TEXTS = [
    "The lake is eighty metres deep at its centre.",
    "Bread needs flour, water, salt and time.",
    "?",
    "  Leading and trailing spaces stay where they are. \r\n",
    "Größe, naïve café, 湖の深さは八十メートルです, глубина озера 🌊",
    "SHOUTING ABOUT A LAKE",
    "The ferry leaves the north shore at seven, calls at both islands, and is back before the market closes.",
    " ".join(
        f"Sounding {number} found {number * 7 % 80} metres." for number in range(200)
    ),  # to be truncated
]
