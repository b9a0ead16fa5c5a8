//! SVG charts. They have no background, and their colours read on both a light and a dark one.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::coord::types::RangedCoordi32;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::library::Library;
use crate::report::{Row, rounded};
use crate::test::{Kind, short_size};

const SIZE: (u32, u32) = (820, 460);
const HEADING_HEIGHT: u32 = 84;
const INK: RGBColor = RGBColor(0x76, 0x7f, 0x8b);
const PERCENTILES: [(&str, &str); 3] = [("p50", "p50_ns"), ("p99", "p99_ns"), ("p99.9", "p999_ns")];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn colour(library: Library) -> RGBColor {
    match library {
        Library::Tautline => RGBColor(0x2f, 0x81, 0xf7),
        Library::Ucx => RGBColor(0xe0, 0x62, 0x1a),
        Library::Libfabric | Library::PlugIn => RGBColor(0x1a, 0xa2, 0x7a),
        Library::Mpich | Library::MpichOverPlugIn => RGBColor(0xc8, 0x64, 0xb4),
        Library::Iceoryx2 | Library::Iceoryx2InPlace => RGBColor(0xb0, 0x92, 0x1e),
    }
}

fn text(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

/// A variant of a library has a dashed line, and any other one long dash.
fn line<C>(library: Library, points: Vec<C>) -> DashedLineSeries<std::vec::IntoIter<C>, u32>
where
    C: Clone,
{
    let style = colour(library).stroke_width(if library.is_ours() { 3 } else { 2 });
    let dash = if Library::COLUMNS.contains(&library) {
        SIZE.0 * SIZE.1
    } else {
        6
    };
    DashedLineSeries::new(points, dash, 4, style)
}

/// Draws the heading and the legend, and leaves the rest to `plot`.
fn figure(
    title: &str,
    conditions: &str,
    row: &Row,
    plot: impl FnOnce(&Area) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    {
        let whole = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let (heading, rest) = whole.split_vertically(HEADING_HEIGHT);
        let bold = ("sans-serif", 22, FontStyle::Bold).into_font().color(&INK);
        heading.draw_text(title, &bold, (10, 8))?;
        heading.draw_text(conditions, &text(16), (10, 34))?;
        let (mut x, y) = (10, 68);
        for &(library, _) in &row.runs {
            for sample in line(library, vec![(x, y), (x + 26, y)]) {
                heading.draw(&sample)?;
            }
            let style = text(17).pos(Pos::new(HPos::Left, VPos::Center));
            heading.draw_text(library.title(), &style, (x + 32, y))?;
            x += 56 + 8 * library.title().len() as i32;
        }
        plot(&rest)?;
        whole.present()?;
    }
    Ok(svg)
}

fn frame<'a, 'b>(area: &'a Area<'b>) -> ChartBuilder<'a, 'static, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(8).margin_right(24);
    builder.x_label_area_size(48).y_label_area_size(76);
    builder
}

/// Latency on a logarithmic axis, or bandwidth on a linear one.
pub fn by_size(title: &str, conditions: &str, rows: &[Row]) -> Result<String> {
    let power = |row: &Row| row.test.size.ilog2() as i32;
    let powers = power(&rows[0])..power(&rows[rows.len() - 1]);
    let figures = |row: &Row| Vec::from_iter(row.runs.iter().filter_map(|run| row.figure(run.0)));
    let figures = Vec::from_iter(rows.iter().flat_map(figures));
    let least = figures.iter().copied().fold(f64::INFINITY, f64::min);
    let most = figures.iter().copied().fold(0.0, f64::max);
    figure(title, conditions, &rows[0], |area| {
        if rows[0].test.kind == Kind::Lat {
            let chart =
                frame(area).build_cartesian_2d(powers, (least / 1.5..most * 1.3).log_scale())?;
            draw_lines(chart, "One way (lower is better)", &duration, rows)
        } else {
            let chart = frame(area).build_cartesian_2d(powers, 0.0..most * 1.05)?;
            draw_lines(
                chart,
                "GB/s (higher is better)",
                &|rate| format!("{rate:.0}"),
                rows,
            )
        }
    })
}

fn duration(ns: &f64) -> String {
    match *ns {
        ..999.0 => format!("{ns:.0} ns"),
        ..999e3 => format!("{:.0} µs", ns / 1e3),
        _ => format!("{:.0} ms", ns / 1e6),
    }
}

fn draw_lines<Y: Ranged<ValueType = f64> + ValueFormatter<f64>>(
    mut chart: ChartContext<SVGBackend, Cartesian2d<RangedCoordi32, Y>>,
    axis: &str,
    label: &dyn Fn(&f64) -> String,
    rows: &[Row],
) -> Result<()> {
    (chart.configure_mesh())
        .x_labels(rows.len())
        .x_label_formatter(&|power| short_size(1 << power))
        .x_desc("Message size, bytes")
        .y_labels(7)
        .y_label_formatter(label)
        .y_desc(axis)
        .label_style(text(15))
        .axis_desc_style(text(17))
        .axis_style(INK)
        .bold_line_style(INK.mix(0.25))
        .light_line_style(TRANSPARENT)
        .draw()?;
    // Ours last, so that it lies on top.
    for &(library, _) in rows[0].runs.iter().rev() {
        let point = |row: &Row| Some((row.test.size.ilog2() as i32, row.figure(library)?));
        chart.draw_series(line(library, rows.iter().filter_map(point).collect()))?;
    }
    Ok(())
}

/// A group of bars for each percentile.
pub fn tail(title: &str, conditions: &str, row: &Row) -> Result<String> {
    // A gap follows each group.
    let slots = row.runs.len() + 1;
    let mut bars = Vec::new();
    for (group, (_, key)) in PERCENTILES.iter().enumerate() {
        for (slot, &(library, _)) in row.runs.iter().enumerate() {
            let left = (group * slots + slot) as f64 + 0.5;
            bars.extend(row.median(library, key).map(|ns| (library, left, ns)));
        }
    }
    let most = bars.iter().map(|bar| bar.2).fold(0.0, f64::max);
    figure(title, conditions, row, |area| {
        let width = (PERCENTILES.len() * slots) as f64;
        let mut chart = frame(area).build_cartesian_2d(0.0..width, 0.0..most * 1.1)?;
        (chart.configure_mesh().disable_x_mesh().x_labels(0))
            .y_labels(7)
            .y_label_formatter(&|ns| format!("{ns:.0}"))
            .y_desc("One way, ns (lower is better)")
            .label_style(text(15))
            .axis_desc_style(text(17))
            .axis_style(INK)
            .bold_line_style(INK.mix(0.25))
            .light_line_style(TRANSPARENT)
            .draw()?;
        let plot = chart.plotting_area();
        let centred = |size, edge| text(size).pos(Pos::new(HPos::Center, edge));
        for (library, left, ns) in bars {
            let corners = [(left + 0.05, 0.0), (left + 0.95, ns)];
            plot.draw(&Rectangle::new(corners, colour(library).filled()))?;
            let value = Text::new(rounded(ns), (0, -3), centred(15, VPos::Bottom));
            plot.draw(&(EmptyElement::at((left + 0.5, ns)) + value))?;
        }
        for (group, (name, _)) in PERCENTILES.iter().enumerate() {
            let middle = (group as f64 + 0.5) * slots as f64;
            let name = Text::new(*name, (0, 12), centred(18, VPos::Top));
            plot.draw(&(EmptyElement::at((middle, 0.0)) + name))?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::row;

    #[test]
    fn a_chart_names_its_conditions_libraries_and_sizes() {
        for kind in ["lat", "bw"] {
            let rows = Vec::from_iter((3..=22).map(|power| {
                let figures = [1.0, 1.7, 2.0, 2.6, 4.0].map(|factor| {
                    let ns = factor * (60.0 + f64::from(1 << power) / 25.0);
                    if kind == "lat" {
                        ns
                    } else {
                        f64::from(1 << power) / ns
                    }
                });
                row(&format!("shm:{kind}:{}", 1 << power), &figures)
            }));
            let svg = by_size("Title", "near, 40 ns", &rows).unwrap();
            let words = ["near, 40 ns", "8", "64K", "4M"].into_iter();
            for word in words.chain(Library::COLUMNS.map(Library::title)) {
                assert!(svg.lines().any(|line| line == word), "{kind}: {word}");
            }
        }
    }
}
