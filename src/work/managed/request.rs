//! Reads and checks what `jobs launch` or `jobs pool apply` was asked for, before any of it is placed.

use std::sync::Arc;

use indexmap::IndexSet;

use super::Managed;
use crate::api::JobsLaunch;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::model::notify::Notify;
use crate::model::settings::Settings;
use crate::model::task::{Header, Purpose, Sweep, Task, check_environment};

/// What was asked for, checked and not yet placed.
pub(super) struct Request {
    pub header: Header,
    pub tasks: Vec<Task>,
    /// One for each task.
    pub settings: Vec<Settings>,
    pub sweep: Sweep,
    /// The variables that differ between the sweep's jobs.
    pub varying: Vec<String>,
    pub depends_on: Vec<(u32, u32)>,
    pub race: bool,
    pub notify: Option<Notify>,
}

impl Managed {
    pub(super) async fn read_request(
        self: &Arc<Self>,
        mut request: JobsLaunch,
        purpose: Purpose,
        caller: &Caller,
    ) -> Result<Request> {
        let copies = request.num_jobs.map_or(1, u32::from);
        let mut sweep = Sweep { files: request.env_files, axes: request.sweep, copies };
        request.task.overrides.fields.extend(request.name.map(|name| ("name".into(), name)));
        sweep.check()?;
        let depends_on = self.prerequisites(&request.depends_on, caller).await?;
        // A value that every job has satisfies the task. The placeholder shows where one would be substituted.
        let placeholder = format!("tow-swept-{}", random_hex(8));
        let shared = sweep.shared(&placeholder);
        let is_shared =
            |name: &str| shared.iter().any(|own| own.name == name && own.value != placeholder);
        let varying = IndexSet::<_>::from_iter(
            sweep.values().map(|own| &own.name).filter(|name| !is_shared(name)),
        );
        let varying = varying.into_iter().cloned().collect();
        request.task.overrides.variables.extend(shared);
        let (header, loaded) = request.task.load_all(purpose, &self.services.paths, caller)?;
        let (mut tasks, settings): (Vec<_>, Vec<_>) = loaded.into_iter().unzip();
        if sweep.jobs() > 1 && tasks.len() > 1 {
            return Err(Error::usage("a sweep takes one task, not a pipeline or a group")
                .hint("launch one for each set of values, in a loop"));
        }
        for task in &mut tasks {
            if task.paths().any(|path| path.contains(&placeholder)) {
                return Err(Error::usage("a swept variable is used in `workdir`, `file_mounts`, `volumes` or `image_id`, which a sweep's jobs share")
                    .hint("mount the directory above it and choose in `run`, or launch the jobs in a loop"));
            }
            task.variables.forget_value(&placeholder);
            sweep.keep_secrets_of(&task.variables);
            let common = task.variables.size();
            sweep.members().try_for_each(|member| {
                let own =
                    member.variables.iter().filter(|own| task.variables.get(&own.name).is_none());
                check_environment(common + own.map(|own| own.size()).sum::<usize>())
            })?;
            if task.setup.is_none() && task.run.is_none() && purpose == Purpose::Managed {
                return Err(Error::usage("a managed job needs something to run")
                    .hint("give a command, or a task with `run`"));
            }
        }
        let notify =
            settings[0].notify(request.notify.as_deref())?.filter(|_| purpose != Purpose::Pool);
        Ok(Request {
            header,
            tasks,
            settings,
            sweep,
            varying,
            depends_on,
            race: request.race,
            notify,
        })
    }
}
