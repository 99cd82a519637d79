"""Draws curves against message size, with gnuplot."""

import subprocess

# Told apart by their dashes and points too.
STYLES = {
    "Floor": "linecolor '#888888' dashtype 2 pointtype 1",
    "UCX": "linecolor '#d55e00' pointtype 4",
    "Towline": "linecolor '#0072b2' linewidth 2.5 pointtype 7",
}


def draw(path, title, unit, curves):
    """`curves` maps names of STYLES to their values by size."""
    names = [name for name in STYLES if name in curves]
    plots = ", ".join(f"'-' with linespoints {STYLES[name]} pointsize 0.6 title '{name}'" for name in names)
    points = "".join("".join(f"{size} {value}\n" for size, value in curves[name].items()) + "e\n"
                     for name in names)
    script = f"""
        set terminal svg size 620,380 background 'white' font 'sans-serif,13'
        set title '{title}'
        set xlabel 'message size'
        set ylabel '{unit}'
        set logscale xy
        set xrange [1:2**26]
        set xtics ('1 B' 1, '32 B' 32, '1 KiB' 2**10, '32 KiB' 2**15, '1 MiB' 2**20, '32 MiB' 2**25)
        set grid
        set key top left reverse Left
        plot {plots}\n{points}"""
    path.write_bytes(subprocess.run(["gnuplot"], input=script.encode(), stdout=subprocess.PIPE,
                                    check=True).stdout)
