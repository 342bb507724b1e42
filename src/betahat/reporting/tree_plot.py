"""A model tree, from left to right."""

from betahat.core.errors import BetahatError, counted
from betahat.reporting.canvas import GREY, Axes, colour, label, literal
from betahat.reporting.view import View
from betahat.results.tree import TreeFit

_DEEPEST = 4


def tree(ax: Axes, view: View) -> None:
    if not isinstance(view.fit, TreeFit):
        raise BetahatError("kind='tree' is for one fit from model_tree.")
    wording, ends = view.fit.wording, list[int]()
    own = wording.tree

    def leaves(node: int) -> slice:
        first = last = node
        while own.features[first] >= 0:
            first += 1
        while own.features[last] >= 0:
            last = own.seconds[last]
        return slice(own.seconds[first], own.seconds[last] + 1)

    def draw(node: int, depth: int) -> float:
        if own.features[node] < 0 or depth == _DEEPEST:
            below, y = leaves(node), float(len(ends))
            ends.append(depth)
            name = (
                f"leaf {below.stop}"
                if own.features[node] < 0
                else f"leaves {below.start + 1}-{below.stop}"
            )
            text, shade = f"{name}, {counted(int(own.sizes[below].sum()), 'row')}", colour(2)
        else:
            ys = [draw(child, depth + 1) for child in (node + 1, own.seconds[node])]
            y, cut, shade = sum(ys) / 2, own.cuts[node], colour(0)
            text = wording.test(node).replace(f"{cut:.15g}", f"{cut:.5g}")
            ax.plot(
                [depth + 1, depth, depth, depth + 1], [ys[0], ys[0], ys[1], ys[1]], color=GREY, lw=1
            )
        box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": shade}
        ax.text(depth, y, literal(text, 30), ha="center", va="center", fontsize=7.5, bbox=box)
        return y

    draw(0, 0)
    ax.set(xlim=(-0.6, max(ends) + 0.6), ylim=(len(ends) - 0.4, -0.6))
    label(ax, "Model tree (rows that pass a test go up)", "", "")
    ax.set_axis_off()
