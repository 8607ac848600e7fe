//! Draws the rows that must beat a peer as an SVG bar chart.

use std::fmt::Write;

use crate::report::{Row, short};

const LABELS_WIDTH: f64 = 470.0;
const BARS_WIDTH: f64 = 330.0;
const ROW_HEIGHT: usize = 34;
const TOP: usize = 52;

/// The axis is logarithmic, from a half to this.
const LARGEST: f64 = 64.0;

pub(crate) fn draw(rows: &[Row]) -> String {
    let rows: Vec<&Row> = rows.iter().filter(|row| row.target > 1.0).collect();
    let x = |ratio: f64| {
        LABELS_WIDTH + BARS_WIDTH * (2.0 * ratio.clamp(0.5, LARGEST)).log(2.0 * LARGEST)
    };
    let (width, bottom) = (
        LABELS_WIDTH + BARS_WIDTH + 60.0,
        TOP + ROW_HEIGHT * rows.len(),
    );
    let mut svg = String::new();
    let mut add = |element: String| writeln!(svg, "{element}").expect("a string takes any text");
    add(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{}" font-family="sans-serif" font-size="12">"#,
        bottom + 30
    ));
    add(r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned());
    add(r#"<text x="12" y="24" font-size="15" font-weight="bold">How many times better than the peer (black mark: the target)</text>"#.to_owned());
    for ratio in [1.0, 2.0, 4.0, 8.0, 16.0, 32.0] {
        let (x, y) = (x(ratio), bottom + 16);
        add(format!(
            r#"<path d="M{x:.1} {}V{bottom}" stroke="lightgray"/>"#,
            TOP - 8
        ));
        add(format!(
            r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{ratio}×</text>"#
        ));
    }
    for (index, row) in rows.iter().enumerate() {
        let y = TOP + ROW_HEIGHT * index;
        let (start, end) = (x(row.ratio.min(1.0)), x(row.ratio.max(1.0)));
        let fill = if row.ratio >= row.target {
            "steelblue"
        } else {
            "darkorange"
        };
        let label = end.max(x(row.target)) + 6.0;
        add(format!(
            r#"<text x="12" y="{}">{}</text>"#,
            y + 9,
            escape(&row.work)
        ));
        add(format!(
            r#"<text x="12" y="{}" fill="dimgray" font-size="11">{}</text>"#,
            y + 22,
            escape(&row.peer_name)
        ));
        add(format!(
            r#"<rect x="{start:.1}" y="{y}" width="{:.1}" height="20" fill="{fill}"/>"#,
            end - start
        ));
        add(format!(
            r#"<path d="M{:.1} {}v26" stroke="black" stroke-width="2"/>"#,
            x(row.target),
            y - 3
        ));
        add(format!(
            r#"<text x="{label:.1}" y="{}">{}×</text>"#,
            y + 14,
            short(row.ratio)
        ));
    }
    svg + "</svg>\n"
}

/// Markdown's code marks mean nothing here.
fn escape(text: &str) -> String {
    text.replace('`', "")
        .replace('&', "&amp;")
        .replace('<', "&lt;")
}
