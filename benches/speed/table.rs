//! Medians, and their Markdown table and plot.

use std::fmt::Write;

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn runs() -> usize {
    std::env::var("BENCH_RUNS").map_or(3, |runs| runs.parse().unwrap())
}

/// Takes the measurements in turn, so that a noisy minute hits them all, and gives their medians.
pub async fn medians<const N: usize>(
    mut run: impl AsyncFnMut() -> [Option<f64>; N],
) -> [Option<f64>; N] {
    let mut all = Vec::new();
    for _ in 0..runs() {
        all.push(run().await);
    }
    std::array::from_fn(|index| all.iter().map(|run| run[index]).collect::<Option<_>>().map(median))
}

fn figure(value: f64) -> String {
    match value {
        1000.0.. => {
            format!("{:.0},{:03.0}", (value.round() / 1000.0).floor(), value.round() % 1000.0)
        }
        100.0.. => format!("{value:.0}"),
        _ => format!("{value:.1}"),
    }
}

pub struct Table {
    /// The rates that Node has a figure for.
    compared: Vec<(String, f64, f64)>,
}

impl Table {
    pub fn start() -> Self {
        println!("| Work | Unit | Ours | Node Pulse | Ours / Node | Floor | Ours / floor |");
        println!("|---|---|--:|--:|--:|--:|--:|");
        Self { compared: Vec::new() }
    }

    pub fn alone(&mut self, work: &str, unit: &str, ours: impl Into<Option<f64>>) {
        self.row(work, unit, [ours.into(), None, None]);
    }

    pub fn row(&mut self, work: &str, unit: &str, [ours, node, floor]: [Option<f64>; 3]) {
        let ours = ours.unwrap();
        let beside = |other: Option<f64>, ratio: fn(f64) -> String| {
            other.map_or("|".into(), |other| format!("{} | {}", figure(other), ratio(ours / other)))
        };
        let times = |ratio| {
            if ratio < 1.0 { format!("1/{:.1}", 1.0 / ratio) } else { format!("{ratio:.1}×") }
        };
        let share = |ratio| format!("{:.0}%", ratio * 100.0);
        println!(
            "| {work} | {unit} | {} | {} | {} |",
            figure(ours),
            beside(node, times),
            beside(floor, share)
        );
        self.compared
            .extend(node.filter(|_| unit == "events/s").map(|node| (work.into(), ours, node)));
    }

    /// An SVG with a pair of bars for each rate.
    pub fn plot(&self) -> String {
        let most = self.compared.iter().map(|row| row.1.max(row.2)).fold(1.0, f64::max);
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='{}' font-family='sans-serif' font-size='13'>\n\
             <rect width='100%' height='100%' fill='white'/>\n\
             <text x='10' y='20' font-weight='bold'>Events a second</text>\n",
            self.compared.len() * 62 + 36
        );
        for (top, (work, ours, node)) in (44..).step_by(62).zip(&self.compared) {
            writeln!(svg, "<text x='10' y='{top}'>{}</text>", work.replace('`', "")).unwrap();
            for (y, rate, name, colour) in
                [(top + 6, ours, "ours", "#2b6cb0"), (top + 23, node, "Node Pulse", "#a0aec0")]
            {
                let width = (rate / most * 620.0).ceil();
                writeln!(svg, "<rect x='10' y='{y}' width='{width}' height='14' fill='{colour}'/>")
                    .unwrap();
                writeln!(
                    svg,
                    "<text x='{}' y='{}'>{} {name}</text>",
                    width + 16.0,
                    y + 12,
                    figure(*rate)
                )
                .unwrap();
            }
        }
        svg + "</svg>\n"
    }
}
