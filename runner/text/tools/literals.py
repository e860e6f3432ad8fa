"""Find where a JSON or Python literal ends, as its text streams by."""

from runner.text.scanner import Scanner, Sink, Waiting, choices

_OPEN, _CLOSE, _JSON_QUOTE, _OTHER_QUOTE, _TAG = range(5)


def read_literal(
    scanner: Scanner, sink: Sink, *, is_in_object: bool = False, quotes: tuple[str, str] = ("", "")
) -> Waiting[None]:
    """Give `sink` one object, list or string, or the rest of the object that the scanner `is_in_object`.

    `quotes` may enclose a string, as JSON's do. A tag outside a string ends a literal that was never closed.
    """
    is_list = not is_in_object and (yield from scanner.peek()) == "["
    brackets = ("[", "]") if is_list else ("{", "}")
    marks = choices(*brackets, '"', quotes[0], "<")
    depth = 1 if is_in_object else 0
    while found := (yield from scanner.until(marks, sink)):
        if found.choice == _TAG:
            return
        sink(scanner.take(len(found.text)))
        if found.choice == _OPEN:
            depth += 1
        elif found.choice == _CLOSE:
            depth -= 1
        else:
            yield from _rest_of_string(scanner, sink, '"' if found.choice == _JSON_QUOTE else quotes[1])
        if depth == 0:
            return


def _rest_of_string(scanner: Scanner, sink: Sink, quote: str) -> Waiting[None]:
    backslash = "\\" if quote in "\"'" else ""  # between a format's own quotes, it escapes nothing
    marks = choices(quote, backslash)
    while found := (yield from scanner.until(marks, sink)):
        sink(scanner.take(len(found.text)))
        if found.choice == 0:
            return
        escaped = yield from scanner.peek()
        sink(scanner.take(len(escaped)))
