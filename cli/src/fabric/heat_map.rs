//! Each rank's rate to each other rank, as a picture. A row is a sender and a column a receiver.

use std::fmt::Write;

use super::judge::Verdict;
use super::reading::{Pair, Place};
use super::report::{describe, name};
use super::survey::Survey;

/// A shade: its meaning, its mark in text, its ANSI colour and its colour in SVG. The marks differ
/// without their colours, and the faults are told apart without red and green.
type Shade = (&'static str, &'static str, u8, &'static str);

const SHADES: [Shade; 5] = [
    ("usual rate", "░░", 34, "#deebf7"),
    ("under 80%", "▒▒", 34, "#9ecae1"),
    ("under 50%", "▓▓", 34, "#3182bd"),
    ("slow", "SS", 33, "#f59e0b"),
    ("unreachable", "XX", 31, "#7f1d1d"),
];

/// In a large job a cell covers several ranks each way, and shows the worst of its pairs.
pub struct HeatMap<'a> {
    places: &'a [Place],
    ranks_in_cell: usize,
    /// By row, then column. A cell has no shade if none of its pairs was tested.
    cells: Vec<Vec<Option<(usize, &'a Pair)>>>,
}

impl<'a> HeatMap<'a> {
    fn new(survey: &'a Survey, places: &'a [Place], most_cells: usize) -> Self {
        let ranks_in_cell = places.len().div_ceil(most_cells);
        let side = places.len().div_ceil(ranks_in_cell);
        let mut cells = vec![vec![None; side]; side];
        for pair in &survey.pairs {
            let [a, b] = pair.ranks.map(|rank| rank / ranks_in_cell);
            for ([from, to], reading) in [[a, b], [b, a]].into_iter().zip(pair.readings) {
                let usual = survey.judge.usual(pair).map_or(0.0, |usual| usual.rate);
                let is_under = |share| usize::from(f64::from(reading.rate) < share * usual);
                let shade = match survey.judge.verdict(pair) {
                    Verdict::Ok => is_under(0.8) + is_under(0.5),
                    Verdict::Slow => 3,
                    Verdict::Unreachable => 4,
                };
                if cells[from][to].is_none_or(|(worst, _)| shade > worst) {
                    cells[from][to] = Some((shade, pair));
                }
            }
        }
        Self {
            places,
            ranks_in_cell,
            cells,
        }
    }

    fn label(&self, cell: usize) -> String {
        let first = cell * self.ranks_in_cell;
        match (first + self.ranks_in_cell).min(self.places.len()) - 1 {
            last if last == first => name(self.places, first),
            last => format!("ranks {first}-{last}"),
        }
    }

    fn widest_label(&self) -> usize {
        let widths = (0..self.cells.len()).map(|row| self.label(row).chars().count());
        widths.max().unwrap_or(0)
    }

    pub fn text(survey: &Survey, places: &[Place], in_colour: bool) -> String {
        let map = HeatMap::new(survey, places, 32);
        let paint = |(_, mark, colour, _): Shade| match in_colour {
            true => format!("\x1b[{colour}m{mark}\x1b[0m"),
            false => mark.into(),
        };
        let width = map.widest_label();
        let columns = (0..map.cells.len()).step_by(4);
        let columns = String::from_iter(columns.map(|at| format!("{:<8}", at * map.ranks_in_cell)));
        let mut text = format!("{:>width$}  {}\n", "to rank", columns.trim_end());
        for (row, cells) in map.cells.iter().enumerate() {
            let marks = cells.iter().map(|cell| match cell {
                Some((shade, _)) => paint(SHADES[*shade]),
                None => "  ".into(),
            });
            let marks = String::from_iter(marks);
            let _ = writeln!(text, "{:>width$}  {}", map.label(row), marks.trim_end());
        }
        let key = SHADES.map(|shade| format!("{} {}", paint(shade), shade.0));
        format!("{text}{}\n", key.join("  "))
    }

    pub fn svg(survey: &Survey, places: &[Place]) -> String {
        const LINE: usize = 16;
        const KEY_ENTRY: usize = 110;
        let map = HeatMap::new(survey, places, 128);
        let count = map.cells.len();
        let size = (640 / count).clamp(6, 40);
        let (left, top) = (map.widest_label() * 8 + LINE, 4 * LINE);
        let width = left + (count * size).max(SHADES.len() * KEY_ENTRY) + LINE;
        let bottom = top + count * size;
        let text = |x, y, anchor, words: &str| {
            let words = escape(words);
            format!("<text x='{x}' y='{y}' text-anchor='{anchor}'>{words}</text>\n")
        };
        let square = |x, y, size: usize, shade: usize, title: &str| {
            let (size, fill, title) = (size - 1, SHADES[shade].3, escape(title));
            format!(
                "<rect x='{x}' y='{y}' width='{size}' height='{size}' fill='{fill}'>\
                 <title>{title}</title></rect>\n"
            )
        };
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{}' \
             font-family='sans-serif' font-size='12'>\n\
             <rect width='100%' height='100%' fill='white'/>\n",
            bottom + 3 * LINE
        );
        svg += &text(
            left,
            3 * LINE / 2,
            "start",
            "Rate from the row's rank to the column's",
        );
        for (row, cells) in map.cells.iter().enumerate() {
            let (y, middle) = (top + row * size, row * size + size / 2);
            if row % LINE.div_ceil(size) == 0 {
                svg += &text(left - 6, top + middle + 4, "end", &map.label(row));
            }
            if row % 40_usize.div_ceil(size) == 0 {
                let first = (row * map.ranks_in_cell).to_string();
                svg += &text(left + middle, top - 6, "middle", &first);
            }
            for (column, cell) in cells.iter().enumerate() {
                if let Some((shade, pair)) = *cell {
                    svg += &square(
                        left + column * size,
                        y,
                        size,
                        shade,
                        &describe(places, pair),
                    );
                }
            }
        }
        for (shade, (meaning, ..)) in SHADES.into_iter().enumerate() {
            let (x, y) = (left + shade * KEY_ENTRY, bottom + LINE);
            svg += &square(x, y, LINE, shade, meaning);
            svg += &text(x + LINE + 4, y + 12, "start", meaning);
        }
        svg + "</svg>\n"
    }
}

/// For the text of an element. Names have lost their control characters already.
fn escape(text: &str) -> String {
    (text.replace('&', "&amp;").replace('<', "&lt;")).replace('>', "&gt;")
}
