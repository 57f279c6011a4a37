//! Draws a benchmark's latency and bandwidth as an SVG picture.

use std::fmt::Write;

use super::report::{Report, Timing};
use crate::text;

const PANEL: (f64, f64) = (400.0, 300.0);
const PANEL_LEFTS: [f64; 2] = [70.0, 550.0];
const PANEL_TOP: f64 = 80.0;
const WIDTH: f64 = 990.0;
const LEGEND_TOP: f64 = PANEL_TOP + PANEL.1 + 70.0;
const LEGEND_COLUMNS: usize = 3;
/// They stay apart for readers who confuse red and green.
const COLOURS: [&str; 8] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#666666"];

/// One line in each panel.
struct Curve<'a> {
    name: String,
    colour: &'static str,
    dashed: bool,
    points: Vec<(f64, &'a Timing)>,
}

/// Maps values to the range from 0 to 1.
struct Axis {
    logarithmic: bool,
    ends: (f64, f64),
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// With ticks at powers of `base`, few enough for their labels.
    fn logarithmic(values: impl Iterator<Item = f64>, base: f64, label: fn(f64) -> String) -> Self {
        let powers = values.map(|value| value.log2() / base.log2());
        let (least, most) = powers.fold((f64::MAX, f64::MIN), |(a, b), power| (a.min(power), b.max(power)));
        let least = least.floor() as i32;
        let most = (most.ceil() as i32).max(least + 1);
        let powers = (least..=most).step_by(((most - least) as usize).div_ceil(7));
        let ticks = powers.map(|power| base.powi(power)).map(|value| (value, label(value))).collect();
        Self { logarithmic: true, ends: (base.powi(least), base.powi(most)), ticks }
    }

    /// From zero, with round ticks.
    fn linear(values: impl Iterator<Item = f64>) -> Self {
        let most = values.fold(1e-3, f64::max);
        let decade = 10f64.powf((most / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0].map(|unit| unit * decade).into_iter().find(|step| step * 6.0 >= most);
        let step = step.unwrap_or(10.0 * decade);
        let steps = (most / step).ceil();
        let ticks = (0..=steps as u32).map(|tick| f64::from(tick) * step).map(|value| (value, number(value)));
        Self { logarithmic: false, ends: (0.0, steps * step), ticks: ticks.collect() }
    }

    fn place(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        (scale(value) - scale(self.ends.0)) / (scale(self.ends.1) - scale(self.ends.0))
    }
}

fn number(value: f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}

/// Makes any text safe between tags. XML has no way to write most control characters.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ")
}

fn curves(report: &Report) -> Vec<Curve<'_>> {
    let series: Vec<_> = report.rows.chunk_by(|a, b| a.series() == b.series()).collect();
    let mut curves = Vec::new();
    for (index, rows) in series.iter().enumerate() {
        let (name, colour) = (rows[0].series(), COLOURS[index % COLOURS.len()]);
        let points = rows.iter().map(|row| (row.bytes.max(1) as f64, &row.out_of_place)).collect();
        let theirs = rows
            .iter()
            .filter_map(|row| Some((row.bytes.max(1) as f64, &row.against.as_ref()?.out_of_place)));
        let other_colour = if series.len() == 1 { COLOURS[1] } else { colour };
        let other_name = format!("{name}, the other library");
        curves.push(Curve { name, colour, dashed: false, points });
        curves.push(Curve { name: other_name, colour: other_colour, dashed: true, points: theirs.collect() });
    }
    curves.retain(|curve| !curve.points.is_empty());
    curves
}

/// The picture's elements so far.
#[derive(Default)]
struct Picture(String);

impl Picture {
    fn add(&mut self, element: std::fmt::Arguments) {
        writeln!(self.0, "{element}").expect("a string takes any text");
    }

    fn text(&mut self, (x, y): (f64, f64), attributes: &str, text: &str) {
        self.add(format_args!(r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{}</text>"#, escaped(text)));
    }

    fn line(&mut self, points: &[(f64, f64)], attributes: &str) {
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        self.add(format_args!(r#"<polyline points="{}" fill="none" {attributes}/>"#, points.join(" ")));
    }

    fn curve(&mut self, points: &[(f64, f64)], Curve { colour, dashed, .. }: &Curve) {
        let dashes = if *dashed { "6 4" } else { "none" };
        self.line(points, &format!(r#"stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#));
        for (x, y) in points {
            self.add(format_args!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.5" fill="{colour}"/>"#));
        }
    }

    fn panel(
        &mut self,
        left: f64,
        title: &str,
        axes: [&Axis; 2],
        curves: &[Curve],
        value: fn(&Timing) -> f64,
    ) {
        const GRID: &str = r##"stroke="#ddd""##;
        const CENTRED: &str = r#"text-anchor="middle""#;
        let (right, bottom) = (left + PANEL.0, PANEL_TOP + PANEL.1);
        let x = |size| left + axes[0].place(size) * PANEL.0;
        let y = |value| bottom - axes[1].place(value) * PANEL.1;
        self.text((left, PANEL_TOP - 12.0), r#"font-weight="bold""#, title);
        for (size, label) in &axes[0].ticks {
            self.line(&[(x(*size), PANEL_TOP), (x(*size), bottom)], GRID);
            self.text((x(*size), bottom + 18.0), CENTRED, label);
        }
        for (value, label) in &axes[1].ticks {
            self.line(&[(left, y(*value)), (right, y(*value))], GRID);
            self.text((left - 8.0, y(*value) + 4.0), r#"text-anchor="end""#, label);
        }
        self.line(&[(left, PANEL_TOP), (left, bottom), (right, bottom)], r##"stroke="#444""##);
        self.text((left + PANEL.0 / 2.0, bottom + 38.0), CENTRED, "size of a rank's largest buffer");
        for curve in curves {
            let points: Vec<_> =
                curve.points.iter().map(|(size, timing)| (x(*size), y(value(timing)))).collect();
            self.curve(&points, curve);
        }
    }
}

/// The whole SVG document, for calls out of place.
pub fn draw(report: &Report) -> String {
    let curves = curves(report);
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let sizes = Axis::logarithmic(points().map(|(size, _)| *size), 2.0, text::size);
    let times = Axis::logarithmic(points().map(|(_, timing)| timing.time_us), 10.0, number);
    let bandwidths = Axis::linear(points().map(|(_, timing)| timing.bus_gb_s));

    let mut picture = Picture::default();
    let height = LEGEND_TOP + 20.0 * curves.len().div_ceil(LEGEND_COLUMNS) as f64;
    picture.add(format_args!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
    ));
    picture.add(format_args!(r#"<rect width="100%" height="100%" fill="white"/>"#));
    let title = format!("unisono {}: {}{}", report.unisono, report.job, report.conditions);
    picture.text((PANEL_LEFTS[0], 26.0), r#"font-size="16" font-weight="bold""#, &title);
    let subtitle =
        report.against.iter().fold(report.device.clone(), |text, other| format!("{text}; against {other}"));
    picture.text((PANEL_LEFTS[0], 44.0), r##"fill="#555""##, &subtitle);
    picture.panel(PANEL_LEFTS[0], "Time of a call (µs)", [&sizes, &times], &curves, |timing| timing.time_us);
    picture.panel(PANEL_LEFTS[1], "Bus bandwidth (GB/s)", [&sizes, &bandwidths], &curves, |timing| {
        timing.bus_gb_s
    });
    for (index, curve) in curves.iter().enumerate() {
        let x = PANEL_LEFTS[0] + 300.0 * (index % LEGEND_COLUMNS) as f64;
        let y = LEGEND_TOP + 20.0 * (index / LEGEND_COLUMNS) as f64;
        picture.curve(&[(x, y - 4.0), (x + 26.0, y - 4.0)], curve);
        picture.text((x + 34.0, y), "", &curve.name);
    }
    picture.0 + "</svg>\n"
}
