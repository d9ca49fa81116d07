"""Tables as LaTeX, for a document that uses the booktabs package."""

from wdd.report.tables import Table

_ALIGNMENTS = {"text": "l", "verdict": "l", "number": "r"}
# What LaTeX would act on, then what its default fonts would misprint or lack.
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--", "…": r"\dots{}"}
    | {"−": "$-$", "·": r"$\cdot$", "²": "$^2$", "₁": "$_1$", "₂": "$_2$", "∞": r"$\infty$"}
    | {"α": r"$\alpha$", "β": r"$\beta$", "λ": r"$\lambda$"}
)


def latex(table: Table, experiment: str) -> str:
    """A `tabular`, under a comment that says what it is. Its notes would not fit a page, so are comments."""
    columns = [column for column in table.columns if column.kind in _ALIGNMENTS]
    heads, *rows = (
        # Without the braces, the `\\` before a row would take a leading [ or * for its own option.
        "{}" + " & ".join(cell.translate(_ESCAPES) for cell in row) + r" \\"
        for row in zip(*([column.head, *column.cells] for column in columns), strict=True)
    )
    begin = rf"\begin{{tabular}}{{{''.join(_ALIGNMENTS[column.kind] for column in columns)}}}"
    lines = [begin, r"\toprule", heads, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    notes = [
        f"% {column.head}, row {row}: {cell}"
        for column in table.columns
        for row, cell in enumerate(column.cells, start=1)
        if column.kind == "note" and cell
    ]
    return "\n".join([f"% {experiment}: {table.title}", *lines, *notes, ""])
