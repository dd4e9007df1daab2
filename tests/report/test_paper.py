"""The figures and the LaTeX tables, used as an author would use them."""

import re
import shutil
import subprocess

import matplotlib as mpl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from jaxgate.report import analyse_record, canvas, plots
from jaxgate.report.canvas import Point, draw_panels
from jaxgate.report.markup import Table, to_latex
from tests.report.studies import make_record, noisy, report

LOOKS = [4, 8, 12]
AWKWARD_NAMES = [
    "resnet_with_a_very_long_name [optimizer.learning_rate=0.001, model.attention_options.reduction=16]",
    "W" * 120,
    "M" * 20,
    r"\input{missing} \end{tabular} $x^2$ 50% #1 ~ & ^^41",
    '[1em] *a "b" --c !`d',
    "门控 \N{GREEK SMALL LETTER ALPHA}=1.5 \N{GRINNING FACE} é ą ð e\N{COMBINING ACUTE ACCENT}",
    "-0.5",
]
# Each is a class option, a preamble, and the name of a study.
DOCUMENTS = [
    ("onecolumn", "", "plain"),
    ("twocolumn", r"\usepackage{graphicx}\IfFileExists{booktabs.sty}{\usepackage{booktabs}}{}", "plain"),
    ("onecolumn", r"\usepackage{graphicx}", "awkward"),
    ("twocolumn", r"\usepackage{graphicx}", "awkward"),
]


def tuned_record(names):
    scores = {name: noisy(2.0, 12, spread=0.01 * 3**index, seed=index) for index, name in enumerate(names)}
    record = make_record(scores, LOOKS)
    for arm in record["arms"]:
        arm["trials"] = [{"values": {"rate": r}, "score": 1 + r, "diverged": 0} for r in (0.01, 0.1, 1.0)]
        arm["chosen"] = {"rate": 0.01}
    return record


def compile_latex(folder, option, preamble, body):
    """Returns pdflatex's complaints."""
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    source = rf"\documentclass[{option}]{{article}}{preamble}\begin{{document}}{body}\end{{document}}"
    (folder / "paper.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    log = (folder / "paper.log").read_text(encoding="utf-8", errors="replace")
    assert "Output written on paper.pdf" in log, log
    return re.findall(r"^(?:!|Overfull|Missing character).*", log, re.MULTILINE)


@pytest.mark.parametrize(("option", "preamble", "study"), DOCUMENTS)
def test_every_table_compiles_and_fits_its_page(tmp_path, option, preamble, study):
    report(tmp_path, tuned_record(["bn", "iebn", "frozen_gate"] if study == "plain" else AWKWARD_NAMES))
    in_a_float = r"\begin{table}\centering\input{tables/looks}\caption{Looks.}\end{table}"
    body = r"\input{results}" + (in_a_float if study == "plain" else "")
    assert compile_latex(tmp_path, option, preamble, body) == []


def test_any_character_compiles_and_a_long_table_breaks_across_pages(tmp_path):
    characters = [chr(code) for code in (*range(0x400), *range(0x2000, 0x2070))]
    rows = [("".join(characters[start : start + 9]), str(start)) for start in range(0, len(characters), 9)]
    assert compile_latex(tmp_path, "onecolumn", "", to_latex(Table("All", ("text", "code"), rows))) == []


def test_a_difference_that_rounds_to_zero_has_no_minus(tmp_path):
    scores = {"old": noisy(2.0, 4), "new": noisy(2.0 - 1e-9, 4, seed=1)}
    assert report(tmp_path, make_record(scores))["comparisons"][0]["mean"] < 0
    for name in ("results.md", "results.tex", "report.html"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert "+0.000" in text and not re.search(r"-\$?0\.0+(?![0-9])", text)


@pytest.mark.usefixtures("with_figures")
def test_figures_are_pdf_files_of_one_column_with_no_type_3_font(tmp_path):
    report(tmp_path, tuned_record(AWKWARD_NAMES[:4]))
    figures = {path.stem: path.read_bytes() for path in (tmp_path / "figures").iterdir()}
    assert figures.keys() == {"forest", "looks", "seeds", "tuning"}
    for content in figures.values():
        width, height = map(float, re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+) \]", content).groups())
        assert width / 72 == 3.25 and height / 72 < 9 and b"/Type3" not in content


def test_long_names_stay_inside_a_figure(tmp_path):
    results = analyse_record(tmp_path, tuned_record([AWKWARD_NAMES[0], AWKWARD_NAMES[3], AWKWARD_NAMES[1]]))
    with mpl.rc_context(canvas.STYLE):
        for figure in (plots.forest(results), plots.seeds(results)):
            drawn = figure.get_tightbbox(FigureCanvasAgg(figure).get_renderer())
            assert min(drawn.x0, drawn.y0) >= 0 and drawn.x1 <= canvas.WIDTH


def test_four_panels_by_layer_fit_a_page_and_name_the_layers_once():
    points = [Point(title, f"stage1_block{block}/norm1", 1.0) for title in "abcd" for block in range(9)]
    figure = draw_panels({"arm": points}, "layer")
    assert figure.get_figheight() < 9
    assert [len(axes.get_xticklabels()) for axes in figure.axes] == [0, 0, 0, 9]


def test_arms_can_be_told_apart_without_colour():
    figure = draw_panels({f"arm {index}": [Point("loss", 1, index)] for index in range(20)}, "epoch")
    assert len({(line.get_linestyle(), line.get_marker()) for line in figure.axes[0].lines}) == 20
