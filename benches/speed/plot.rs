//! The SVG of docs/performance.md.

use crate::{
    contenders::OURS,
    table::{Row, figure},
};

const BARS_LEFT: f64 = 130.0;
const LONGEST_BAR: f64 = 560.0;

/// A group of bars for each row, longest first. Each group has a scale of its own.
pub fn svg(rows: Vec<Row>) -> String {
    let (mut shapes, mut y) = (String::new(), 0);
    for Row { work, mut figures, .. } in rows {
        y += 24;
        shapes +=
            &format!("<text x='10' y='{y}' font-weight='bold'>{work}: events a second</text>\n");
        figures.sort_by(|left, right| right.1.total_cmp(&left.1));
        for (name, rate) in &figures {
            y += 20;
            let width = (rate / figures[0].1 * LONGEST_BAR).ceil();
            let colour = if *name == OURS { "#2b6cb0" } else { "#a0aec0" };
            shapes += &format!(
                "<text x='10' y='{y}'>{name}</text>\n\
                 <rect x='{BARS_LEFT}' y='{}' width='{width}' height='14' fill='{colour}'/>\n\
                 <text x='{}' y='{y}'>{}</text>\n",
                y - 12,
                BARS_LEFT + width + 6.0,
                figure(*rate)
            );
        }
        y += 12;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='{y}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n"
    )
}
