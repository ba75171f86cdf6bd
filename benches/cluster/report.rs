//! The figures, with their spread over runs.

use serde_json::{Value, json};

#[derive(Default)]
pub struct Report {
    workload: &'static str,
    figures: Vec<Figure>,
}

struct Figure {
    workload: &'static str,
    name: String,
    unit: &'static str,
    samples: Vec<f64>,
}

impl Report {
    pub fn begin(&mut self, workload: &'static str) {
        eprintln!("{workload}");
        self.workload = workload;
    }

    /// Adds a sample to the current workload's figure of this name.
    pub fn add(&mut self, name: impl Into<String>, sample: f64, unit: &'static str) {
        let (workload, name) = (self.workload, name.into());
        eprintln!("  {name}: {} {unit}", rounded(sample));
        match self.figures.iter_mut().find(|each| each.workload == workload && each.name == name) {
            Some(figure) => figure.samples.push(sample),
            None => self.figures.push(Figure { workload, name, unit, samples: vec![sample] }),
        }
    }

    pub fn table(&self) -> String {
        let line = |workload: &str, name: &str, [median, least, most]: [String; 3], unit: &str| {
            format!("{workload:<21} {name:<48} {median:>10} {least:>10} {most:>10}  {unit}\n")
        };
        let head = line("workload", "figure", ["median", "least", "most"].map(String::from), "");
        let lines = self.figures.iter().map(|figure| {
            line(figure.workload, &figure.name, figure.spread().map(rounded), figure.unit)
        });
        head + &lines.collect::<String>()
    }

    pub fn json(&self) -> Value {
        let figures = self.figures.iter().map(|figure| {
            let Figure { workload, name, unit, samples } = figure;
            let [median, ..] = figure.spread();
            json!({"workload": workload, "name": name, "unit": unit, "median": median, "samples": samples})
        });
        json!({
            "bucketry": env!("CARGO_PKG_VERSION"),
            "cores": std::thread::available_parallelism().map(usize::from).ok(),
            "figures": figures.collect::<Vec<_>>(),
        })
    }
}

impl Figure {
    /// The median, the least and the most.
    fn spread(&self) -> [f64; 3] {
        [0.5, 0.0, 1.0].map(|share| percentile(&mut self.samples.clone(), share))
    }
}

/// The least sample that `share` of them do not exceed.
pub fn percentile(samples: &mut [f64], share: f64) -> f64 {
    let at = ((samples.len() as f64 * share).ceil() as usize).saturating_sub(1);
    *samples.select_nth_unstable_by(at, f64::total_cmp).1
}

fn rounded(value: f64) -> String {
    let decimals = [1.0, 10.0, 100.0].iter().filter(|bound| value.abs() < **bound).count();
    format!("{value:.decimals$}")
}
