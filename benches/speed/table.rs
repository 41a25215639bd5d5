//! Rows of figures, their medians, and the Markdown table that shows them.

use tokio::task::JoinHandle;

use crate::{
    contenders::{NODE, OURS, RELEASE},
    knobs,
    rivals::is_rival,
};

pub const RATE: &str = "events/s";

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn figure(value: f64) -> String {
    match value {
        999.5.. => {
            let whole = value.round() as u64;
            let thousands = whole / 1000;
            let front =
                if thousands < 1000 { thousands.to_string() } else { figure(thousands as f64) };
            format!("{front},{:03}", whole % 1000)
        }
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

fn ratio(value: f64) -> String {
    match value {
        // A CPU time can be too short to measure.
        _ if !value.is_normal() => "?".into(),
        0.1.. => format!("{}×", figure(value)),
        _ => format!("1/{}", figure(1.0 / value)),
    }
}

pub struct Row {
    pub work: String,
    unit: &'static str,
    /// Each figure and whose it is. Ours is the first.
    pub figures: Vec<(&'static str, f64)>,
    plotted: bool,
}

impl Row {
    /// One figure from each contender's result. Ours must be the first result.
    pub fn of<T>(
        work: &str,
        unit: &'static str,
        results: &[(&'static str, T)],
        read: impl Fn(&T) -> f64,
    ) -> Self {
        let figures = results.iter().map(|(name, result)| (*name, read(result))).collect();
        Self { work: work.into(), unit, figures, plotted: false }
    }

    pub fn new(work: &str, unit: &'static str, ours: f64) -> Self {
        Self::of(work, unit, &[(OURS, ours)], |ours| *ours)
    }

    pub fn beside(mut self, name: &'static str, figure: impl Into<Option<f64>>) -> Self {
        self.figures.extend(figure.into().map(|figure| (name, figure)));
        self
    }

    pub fn plotted(self) -> Self {
        Self { plotted: true, ..self }
    }

    /// Each of `columns` has a cell in the first line. Every other comparison has a line of its own.
    fn print(&self, columns: &[&str]) {
        let ((_, ours), others) = self.figures.split_first().unwrap();
        let cell = |theirs: f64| format!("{} ({})", figure(theirs), ratio(ours / theirs));
        let mut start = format!("| {} | {} | {} |", self.work, self.unit, figure(*ours));
        for column in columns {
            let theirs = others.iter().find(|(name, _)| name == column);
            start += &theirs.map_or(" |".into(), |(_, theirs)| format!(" {} |", cell(*theirs)));
        }
        let lines: Vec<_> = others.iter().filter(|(name, _)| !columns.contains(name)).collect();
        if lines.is_empty() {
            println!("{start} | |");
        }
        let rivals = others.iter().filter(|(name, _)| self.unit == RATE && is_rival(name));
        let fastest = rivals.max_by(|left, right| left.1.total_cmp(&right.1));
        for other @ (name, theirs) in lines {
            let note = if Some(other) == fastest { ", the fastest rival" } else { "" };
            println!("{start} {name}{note} | {} |", cell(*theirs));
            start = format!("|{}", " |".repeat(3 + columns.len()));
        }
    }
}

pub struct Table {
    /// The contenders that have a column.
    columns: Vec<&'static str>,
    plotted: Vec<Row>,
    waiting: Vec<JoinHandle<Vec<Row>>>,
}

impl Table {
    pub fn start() -> Self {
        let columns: Vec<_> = [(RELEASE, knobs::RELEASE_BINARY), (NODE, knobs::NODE_MODULE)]
            .into_iter()
            .filter_map(|(name, variable)| knobs::contender(variable).map(|_| name))
            .collect();
        let headings: String = columns.iter().map(|name| format!(" {name} |")).collect();
        println!("In brackets is our figure divided by theirs.\n");
        println!("| Work | Unit | Ours |{headings} Compared with | Theirs |");
        println!("|---|---|--:|{}---|--:|", "--:|".repeat(columns.len()));
        Self { columns, plotted: Vec::new(), waiting: Vec::new() }
    }

    pub fn add(&mut self, row: Row) {
        row.print(&self.columns);
        self.plotted.extend(row.plotted.then_some(row));
    }

    /// Calls `run` once, unless `BENCH_RUNS` says otherwise.
    pub async fn add_medians<const N: usize>(&mut self, run: impl AsyncFnMut() -> [Row; N]) {
        self.add_medians_of(1, run).await;
    }

    /// Repeats `run` and adds the median of each figure. One run measures every contender, so that
    /// a noisy minute affects them all.
    pub async fn add_medians_of<const N: usize>(
        &mut self,
        usual_runs: usize,
        mut run: impl AsyncFnMut() -> [Row; N],
    ) {
        let mut runs = Vec::new();
        for _ in 0..knobs::runs(usual_runs) {
            runs.push(run().await);
        }
        let last = runs.pop().expect("BENCH_RUNS must be at least 1");
        for (index, mut row) in last.into_iter().enumerate() {
            for (column, (_, figure)) in row.figures.iter_mut().enumerate() {
                let earlier = runs.iter().map(|run| run[index].figures[column].1);
                *figure = median(earlier.chain([*figure]).collect());
            }
            self.add(row);
        }
    }

    /// For rows that only have to wait. The next scenario starts meanwhile, and they are added last.
    pub fn add_later(&mut self, rows: impl Future<Output = Vec<Row>> + Send + 'static) {
        self.waiting.push(tokio::spawn(rows));
    }

    /// Adds the rows that were waiting, and returns those to plot.
    pub async fn finish(mut self) -> Vec<Row> {
        for rows in std::mem::take(&mut self.waiting) {
            rows.await.unwrap().into_iter().for_each(|row| self.add(row));
        }
        self.plotted
    }
}
