//! `render`.

use super::PlaceOptions;
use crate::api::Render;
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::paths::user_name;
use crate::model::plan;
use crate::model::plan::Candidate;
use crate::model::task::{Purpose, Task};
use crate::script;
use crate::script::{Batch, JobSpec};
use crate::work::services::Services;

impl Services {
    /// The script for plain sbatch: fitted to a site if one answers, and as written if none does.
    pub async fn render(&self, request: Render, caller: &Caller) -> Result<String> {
        let (task, settings) = request.task.load(Purpose::Render, &self.paths, caller)?;
        let name = task.name.as_deref().unwrap_or("towline");
        let placed = match self.place(&task, &settings, PlaceOptions::default(), caller).await {
            Err(error) if matches!(error.kind, Kind::NoAnswer | Kind::Login | Kind::NoSite) => {
                Err(error)
            }
            placed => Ok(placed?.choices.swap_remove(0)),
        };
        let offline = plan::without_site(&task, &settings);
        let (batch, base) = match &placed {
            Ok(choice) => {
                let base = choice.facts.base(&choice.candidate.scope)?;
                (choice.batch(&task)?, choice.candidate.scope.workdir.as_ref().map(|_| base))
            }
            Err(error) => {
                caller.warn(format!(
                    "{}; the script is not fitted to a cluster, so check its #SBATCH lines",
                    error.summary()
                ));
                offline_batch(&task, &offline)?
            }
        };
        if placed.is_ok() {
            caller.note(format!(
                "Fitted to {}. Time limit: {}.",
                batch.placement.place(),
                batch.placement.time_limit()
            ));
        }
        let mut job =
            JobSpec::new(&task, name, batch.placement, &user_name(), format!("sky-{name}"));
        job.options = script::JobOptions::of(batch.scope);
        let (script, notices) =
            script::standalone(&batch, &task, &job, base.as_deref(), request.hold);
        caller.warn_all(notices);
        Ok(script)
    }
}

/// The batch for no site in particular, and its `workdir` setting. A path with a variable is an error.
fn offline_batch<'a>(task: &Task, candidate: &'a Candidate) -> Result<(Batch<'a>, Option<String>)> {
    let Candidate { placement, scope, .. } = candidate;
    let expand = |path: &str| match path.contains('$') {
        true => Err(Error::new(format!("{path} needs a site's variables"))
            .hint("write the path out, or set the site up")),
        false => Ok(path.to_string()),
    };
    let base = scope.workdir.as_deref().map(expand).transpose()?;
    let container = script::container(task, placement, scope, base.as_deref(), expand)?;
    let shared = scope.site_workdir.as_deref().filter(|_| !task.stores().is_empty());
    let shared = shared.map(expand).transpose()?;
    let stores = shared.map(|path| path + "/").unwrap_or_default() + ".towline/stores";
    let mounts = script::Mounts::of(task, scope, stores);
    Ok((Batch { placement, scope, container, mounts }, base))
}
