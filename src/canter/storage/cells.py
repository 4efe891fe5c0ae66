"""A user's text in a CSV cell, kept from being run as a spreadsheet formula."""


def as_cell(text: str) -> str:
    """``text``, after an apostrophe if a spreadsheet could take it for a formula.

    Text that begins with an apostrophe gets another, so that ``from_cell`` is an exact inverse.
    Quoting commas and line breaks is left to the CSV writer.
    """
    formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula or text.startswith(("'", "\t", "\r", "\n")) else text


def from_cell(cell: str) -> str:
    """The text that ``as_cell`` was given."""
    return cell.removeprefix("'")
