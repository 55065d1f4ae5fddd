//! Says how managed jobs stand, after `jobs logs` and `jobs wait`.

use crate::api::outcome::{Conclusion, summary};
use crate::cli::terminal::say;
use crate::model::state::ManagedState;

/// Says how the jobs stand, and returns SkyPilot's code for the worst.
pub fn conclude(conclusion: &Conclusion) -> u8 {
    describe(conclusion).into_iter().for_each(say);
    conclusion.code()
}

pub fn describe(conclusion: &Conclusion) -> Vec<String> {
    let mut lines = Vec::new();
    for job in conclusion.worth_telling() {
        let task = (job.task_count > 1 && job.status != ManagedState::Succeeded)
            .then(|| format!("task {}", job.task_name.clone().unwrap_or(job.task_id.to_string())));
        let about: Vec<_> =
            [Some(job.label.clone()).filter(|label| !label.is_empty()), task, job.details.clone()]
                .into_iter()
                .flatten()
                .collect();
        let about =
            if about.is_empty() { String::new() } else { format!(" ({})", about.join(": ")) };
        lines.push(format!("Job {}: {}{about}", job.job_id, job.status));
    }
    if conclusion.jobs() > 1 {
        lines.push(format!("{} jobs: {}", conclusion.jobs(), summary(&conclusion.counts)));
    }
    lines
}
