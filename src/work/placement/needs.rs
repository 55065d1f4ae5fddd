//! What a task's files need of one site: paths that it may write to, a way to its buckets, and its stores.

use std::borrow::Cow;

use indexmap::IndexMap;

use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::{self, quote};
use crate::base::text;
use crate::model::plan::{Misfit, SiteFacts};
use crate::model::settings::{Scope, Settings};
use crate::model::task::{Destination, Image, Mode, Task};
use crate::script::layout;
use crate::site::Site;
use crate::work::files;

/// Where a store's files are, as seen from one site.
#[derive(Clone, PartialEq, Eq)]
pub enum Whereabouts {
    Here,
    Nowhere,
    OnSite(String),
}

pub(super) struct Needs<'a> {
    /// With the default image, if only a container can give it its paths here.
    pub task: Cow<'a, Task>,
    pub notice: Option<String>,
    pub stores: IndexMap<String, Whereabouts>,
    pub misfit: Option<Misfit>,
}

/// It asks the site only if the task has absolute paths or storage.
pub(super) async fn survey<'a>(
    task: &'a Task,
    settings: &Settings,
    site: &Site,
    facts: &SiteFacts,
    caller: &Caller,
) -> Result<Needs<'a>> {
    let (scope, storage) = (settings.resolve(&site.name, None), task.storage());
    let on_host = task.alternatives.iter().any(|own| own.image.is_none());
    let mut script = String::new();
    if on_host {
        let copies = task.mounts.iter().filter(|mount| mount.mode == Mode::Copy);
        let copies: Vec<_> =
            copies.filter_map(|mount| Destination::parse(&mount.destination).ok()).collect();
        script = files::find_unwritable(copies.iter(), &storage);
    }
    for name in task.stores() {
        let dir = layout::in_store(&facts.stores(&scope)?, name, "");
        script += &format!(
            "[[ -z $(find {}/ -mindepth 1 -print -quit 2>/dev/null) ]] || section store-{name}\n",
            quote(&dir)
        );
    }
    let urls = shell::join(storage.iter().filter_map(|mount| mount.url()));
    if !urls.is_empty() {
        let check = if scope.copy_buckets == Some(true) { "choose_tool" } else { "name_remote" };
        script += &format!(
            "{}section buckets; for url in {urls}; do {check} \"$url\" 2>&1; done\n",
            files::bucket_tools(task)
        );
    }
    let mut needs =
        Needs { task: Cow::Borrowed(task), notice: None, stores: IndexMap::new(), misfit: None };
    let mut paths: Vec<_> = task
        .volumes
        .iter()
        .filter(|own| on_host && own.host.is_some())
        .map(|own| own.path.clone())
        .collect();
    if !script.is_empty() {
        let output = site.run(caller, &script).await?;
        paths.extend(output.text("").lines().map(String::from));
        for name in task.stores() {
            let is_here = output.has(&format!("store-{name}"));
            needs.stores.insert(
                name.into(),
                if is_here { Whereabouts::Here } else { Whereabouts::Nowhere },
            );
        }
        if !urls.is_empty() {
            needs.misfit =
                check_buckets(facts, &scope, &task.variables.mask(&output.text("buckets")));
        }
    }
    if !paths.is_empty() && needs.misfit.is_none() {
        needs.use_container(&text::list(paths), settings, facts, &scope);
    }
    Ok(needs)
}

fn check_buckets(facts: &SiteFacts, scope: &Scope, complaints: &str) -> Option<Misfit> {
    let needed = [("rclone", "rclone"), ("fuse", "FUSE")]
        .into_iter()
        .filter(|_| scope.copy_buckets != Some(true));
    let missing: Vec<_> =
        needed.filter(|(tool, _)| !facts.tools.contains(*tool)).map(|(_, name)| name).collect();
    if !missing.is_empty() {
        let why = format!("cannot mount a bucket, since its jobs have no {}", missing.join(" or "));
        return Some(Misfit::new(&facts.name, why).or(
            "--config slurm.buckets=copy copies the bucket in, and writes changes back when a job ends. `tow check --deep` looks on a compute node",
        ));
    }
    let hint = "set that up on the cluster with `rclone config`";
    complaints.lines().next().map(|why| Misfit::new(&facts.name, why).or(hint))
}

impl Needs<'_> {
    /// Gives the default image to each alternative that has none, or drops those if the site cannot run it.
    fn use_container(
        &mut self,
        paths: &str,
        settings: &Settings,
        facts: &SiteFacts,
        scope: &Scope,
    ) {
        let (site, images) = (&facts.name, Image::default_of(settings));
        let image = images.as_ref().and_then(|all| all.container(site));
        let (task, lack) = (self.task.to_mut(), format!("cannot use {paths} without root"));
        let instead = "use a path under ~/ or /tmp/, or a relative one";
        let misfit = match image {
            None => Misfit::new(site, format!("{lack}, and `default_image` is `none`"))
                .or(format!("name an image with --image-id, or {instead}")),
            Some(image) if facts.runtime(image, scope).is_none() => {
                Misfit::new(site, format!("{lack}, and has no Pyxis or Apptainer")).or(instead)
            }
            Some(image) => {
                self.notice = Some(format!(
                    "a job on {site} {lack}, so it runs in the container {image}; the setting `default_image` chooses another"
                ));
                task.alternatives
                    .iter_mut()
                    .for_each(|own| own.image = own.image.take().or(images.clone()));
                return;
            }
        };
        task.alternatives.retain(|own| own.image.is_some());
        self.misfit = task.alternatives.is_empty().then_some(misfit);
    }
}
