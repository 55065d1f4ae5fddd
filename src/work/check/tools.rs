//! Learns which programs a site's jobs have, for `launch` and `validate` to warn by.

use crate::api::Finding;
use crate::base::error::Result;
use crate::base::paths::Paths;
use crate::base::text;
use crate::model::plan::SiteFacts;
use crate::model::task::Tools;
use crate::store::tools;

const COUNTED_ON: [&str; 6] = ["apt", "conda", "docker", "git", "sudo", "uv"];

/// `on_node` is what a compute node had, if a job has just looked. Otherwise the last such look stands.
pub fn learn(
    facts: &SiteFacts,
    has_runtime: bool,
    on_node: Option<Tools>,
    paths: &Paths,
) -> Result<Vec<Finding>> {
    let known = tools::change(paths, &facts.name, |known| {
        (known.on_login, known.has_runtime) = (facts.tools.clone(), has_runtime);
        if let Some(on_node) = &on_node {
            (known.only_on_login, known.only_on_nodes) =
                (&facts.tools - on_node, on_node - &facts.tools);
        }
    })?;
    let tools = known.in_jobs(&facts.tools);
    let (present, absent): (Vec<_>, Vec<_>) =
        COUNTED_ON.into_iter().partition(|name| tools.contains(*name));
    let lists = [("jobs can use", present), ("jobs lack", absent)]
        .into_iter()
        .filter(|(_, names)| !names.is_empty());
    let programs: Vec<_> =
        lists.map(|(words, names)| format!("{words} {}", text::list(names))).collect();
    let buckets = match (tools.contains("rclone"), tools.contains("fuse")) {
        (true, true) => "they can be mounted, with rclone and FUSE",
        (false, _) => {
            "jobs have no rclone to mount them with; `buckets: copy` copies them with aws or gsutil"
        }
        (_, false) => "jobs have no FUSE to mount them with; `buckets: copy` copies them",
    };
    Ok(vec![Finding::ok("tools", programs.join("; ")), Finding::ok("buckets", buckets)])
}
