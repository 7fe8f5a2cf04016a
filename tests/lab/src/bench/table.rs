//! The samples, and their medians.

use std::cell::RefCell;

use serde_json::Value;

use super::systems::System;

/// Rows in the order of their first sample.
#[derive(Default)]
pub struct Table(RefCell<Vec<(String, Samples)>>);

#[derive(Default)]
struct Samples(Vec<(System, f64)>);

impl Samples {
    /// None if the system has no samples.
    fn min_median_max(&self, system: System) -> Option<[f64; 3]> {
        let mut values: Vec<_> = self.0.iter().filter(|sample| sample.0 == system).map(|sample| sample.1).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        Some([values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]])
    }
}

impl Table {
    pub fn add(&self, row: &str, system: System, value: f64) {
        eprintln!("lab: {row} of {}: {}", system.name(), rounded(value));
        let mut rows = self.0.borrow_mut();
        match rows.iter_mut().find(|(name, _)| name == row) {
            Some((_, samples)) => samples.0.push((system, value)),
            None => rows.push((row.to_owned(), Samples(vec![(system, value)]))),
        }
    }

    pub fn medians(&self) -> Value {
        let row = |samples: &Samples| -> Value {
            System::ALL
                .into_iter()
                .map(|system| (system.name(), samples.min_median_max(system).map(|[_, median, _]| median)))
                .collect()
        };
        self.0.borrow().iter().map(|(name, samples)| (name, row(samples))).collect()
    }

    pub fn markdown(&self) -> String {
        let line = |first: &str, cells: [String; 3]| {
            format!("| {first:<31} | {} |\n", cells.map(|cell| format!("{cell:<22}")).join(" | "))
        };
        let mut text = line("Median (least to most)", System::ALL.map(|system| system.name().to_owned()));
        text += &line("---", System::ALL.map(|_| "---".to_owned()));
        for (name, samples) in self.0.borrow().iter() {
            let cell = |system| match samples.min_median_max(system).map(|values| values.map(rounded)) {
                Some([min, median, max]) if min != max => format!("{median} ({min} to {max})"),
                Some([_, median, _]) => median,
                None => String::new(),
            };
            text += &line(&format!("`{name}`"), System::ALL.map(cell));
        }
        text
    }
}

fn rounded(value: f64) -> String {
    let decimals = [100.0, 1.0, 0.1].into_iter().filter(|step| value.abs() < *step && value.fract() != 0.0).count();
    format!("{value:.decimals$}")
}
