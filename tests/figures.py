"""Reading back what a figure shows."""


def titles(figure):
    return [ax.get_title() for ax in figure.axes]
