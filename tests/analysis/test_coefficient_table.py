"""`side_by_side`, and the escaping of labels in rendered results."""

from html.parser import HTMLParser

from small_models import assert_input_error, make_one_step_episodes

import fastirl
from fastirl import datasets


class ParsedHtml(HTMLParser):
    """The tag names and text nodes of an HTML fragment."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text_nodes = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text_nodes.append(data)


def test_side_by_side_renders_text_markdown_and_latex(bus_fit, rank_deficient_fit):
    myopic_fit = fastirl.fit(*datasets.bus(discount=0), errors="bhhh")
    fits = {"dynamic": bus_fit, "myopic": myopic_fit, "other": rank_deficient_fit}
    table = fastirl.side_by_side(fits, digits=3)
    lines = [line.split() for line in str(table).splitlines()]
    assert lines[:3] == [
        ["dynamic", "myopic", "other"],
        ["RC", "10.075", "7.636"],
        ["(1.177)", "(0.720)"],
    ]
    assert ["x0", "not", "identified"] in lines
    assert "| theta11 | 2.293 | 71.513 |  |" in table.markdown()
    assert r"log-likelihood & $-$163.584 & $-$165.459 & $-$2.249 \\" in table.latex()
    assert table.table["fit"].tolist() == ["dynamic"] * 2 + ["myopic"] * 2 + ["other"] * 3
    test_data = datasets.bus([3])[1]
    text = str(fastirl.side_by_side([bus_fit], held_out=test_data))
    assert f"{bus_fit.score(test_data):.4f}" in text
    with assert_input_error("list of fits"):
        fastirl.side_by_side([bus_fit.theta])


def test_labels_are_escaped_in_html_markdown_and_latex():
    label = r"<b>a|b</b> & _c_ [d](e) 5% $x$ \input{f}"
    actions = [label, "line\nbreak"]
    model = fastirl.Tabular([[0, 0]], {label: [[0, 1]]}, discount=0.5, actions=actions)
    fit = fastirl.fit(model, make_one_step_episodes([0, 0], actions, weights=[10, 30]))
    table = fastirl.side_by_side({label: fit})
    for result in (fit, table, fit.counterfactual(), fit.profile_discount([0, 0.5])):
        html = ParsedHtml(result._repr_html_())
        assert html.tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
        assert any(label in text for text in html.text_nodes)
    markdown = r"| &lt;b&gt;a\|b&lt;/b&gt; &amp; \_c\_ \[d\](e) 5% \$x\$ \\input\{f\} | 1.0986 |"
    assert markdown in table.markdown().splitlines()
    assert (
        r"\textless{}b\textgreater{}a\textbar{}b\textless{}/b\textgreater{} \& \_c\_ {[}d{]}(e) "
        r"5\% \$x\$ \textbackslash{}input\{f\} & 1.0986 \\"
    ) in table.latex().splitlines()
    assert "share of line break" in fit.counterfactual().summary()
