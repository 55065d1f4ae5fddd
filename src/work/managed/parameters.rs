//! The file that `jobs gather` leaves in each job's folder, to say which job that was.

use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;

use super::Managed;
use crate::base::error::{Context, Result};
use crate::model::filter::RunFilter;
use crate::work::files::write_beside;

const NAME: &str = "tow-job.json";

impl Managed {
    /// With `in_folders`, each job has a folder below `local`. Without, `local` is the folder of a lone job.
    pub(super) async fn write_parameters(
        self: &Arc<Self>,
        jobs: RunFilter,
        local: &Path,
        in_folders: bool,
    ) -> Result<()> {
        let (this, local) = (self.clone(), local.to_owned());
        let writing = tokio::task::spawn_blocking(move || {
            this.each_job(&jobs, |tasks, status| {
                let run = &tasks[0];
                if run.parameters.is_empty() || !run.has_begun {
                    return Ok(());
                }
                let about = serde_json::json!({
                    "job_id": run.job,
                    "job_name": run.name,
                    "status": status,
                    "parameters": IndexMap::<_, _>::from_iter(run.parameters.iter().cloned()),
                });
                let folder =
                    if in_folders { local.join(run.job.to_string()) } else { local.clone() };
                write_beside(&folder, NAME, format!("{about:#}\n").as_bytes(), &this.services.store)
            })
        });
        writing.await.context("cannot write the jobs' parameters")?
    }
}
