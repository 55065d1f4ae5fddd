//! What the login node fetches by itself, since compute nodes often have no way out.

use super::scan::Git;
use super::{Sources, Synced, Target};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::{export, quote};
use crate::base::{shell, text, timing};
use crate::model::task::{Assignment, Destination, Task};
use crate::script::BUCKET_TOOLS;
use crate::site::Site;

/// The start of a script that reaches buckets with the task's own variables.
pub fn bucket_tools(task: &Task) -> String {
    BUCKET_TOOLS.to_string()
        + &task.bucket_variables().map(|(name, value)| export(name, value)).collect::<String>()
}

/// A script that runs `command` with the destination's path as `$to`: once, or for each node that has its own.
pub(super) fn for_each_copy(
    target: &Target<'_>,
    destination: &Destination,
    command: &str,
) -> String {
    let (dir, path) = (quote(target.dir), target.locate(destination).0);
    // A pattern, since NFS would remember a name that the head has yet to make as missing.
    let others = if path.starts_with("home") { format!("{dir}/node[s]/*") } else { String::new() };
    format!(
        "{} || exit\nfor dir in {dir} {others}; do\nto=$dir/{}\n[[ ! -d $dir/home ]] || {{ {command}; }} || exit\ndone",
        target.make_directory(),
        quote(&path)
    )
}

pub(super) async fn probe(url: &str, task: &Task, site: &Site, caller: &Caller) -> Result<()> {
    let script = format!("{}reach_bucket {}", bucket_tools(task), quote(url));
    let mut output = site.run(caller, &script).await?;
    output.stderr = task.variables.mask(&output.stderr);
    let failed = || {
        Error::new(format!("rclone cannot list {} on {}", task.variables.mask(url), site.name))
            .hint("check the URL. Give rclone credentials on the cluster, or pass them, as in --secret AWS_ACCESS_KEY_ID")
    };
    output.or(failed).map(drop)
}

pub async fn check_tools(sources: &Sources, site: &Site, caller: &Caller) -> Result<()> {
    if sources.buckets.is_empty() {
        return Ok(());
    }
    let urls = shell::join(sources.buckets.iter().map(|(_, url)| url));
    let script = format!("{BUCKET_TOOLS}for url in {urls}; do choose_tool \"$url\" || exit; done");
    let failure = || {
        Error::new(format!("{} has no tool to copy a file mount with", site.name))
            .hint("put one on your PATH on the login node and give it credentials there; Towline uploads none")
    };
    site.run(caller, &script).await?.or(failure).map(drop)
}

pub async fn copy(
    url: &str,
    destination: &Destination,
    task: &Task,
    target: &Target<'_>,
    caller: &Caller,
) -> Result<()> {
    let shown = task.variables.mask(url);
    caller.waiting(format!("Copying {shown} on the login node"));
    let copy = format!("copy {} \"$to\"", quote(url));
    let script = bucket_tools(task) + &for_each_copy(target, destination, &copy);
    let mut output = target.site.pool.run_once(caller, &script, timing::TRANSFER).await?;
    output.stderr = task.variables.mask(&output.stderr);
    output.or(|| {
        Error::new(format!("cannot copy {shown} on {}", target.site.name))
            .hint("check the URL, and the credentials that the tool has on the login node")
    })?;
    caller.waiting("");
    caller.note(format!("Copied {shown}."));
    Ok(())
}

pub async fn clone(
    git: &Git,
    target: &Target<'_>,
    caller: &Caller,
    synced: &mut Synced,
) -> Result<()> {
    let (url, credentials) = text::split_credentials(&git.url);
    caller.waiting(format!("Cloning {url} on the login node"));
    let mut script = include_str!("git.sh").to_string();
    // A token is handed over in the environment, so that it reaches no command line or .git/config.
    if let Some(credentials) =
        credentials.or(caller.origin.var("GIT_TOKEN")).filter(|_| url.starts_with("http"))
    {
        let (user, password) =
            credentials.split_once(':').unwrap_or(("x-access-token", credentials));
        let origin = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        script.extend(
            [("USER", user), ("PASSWORD", password), ("ORIGIN", &origin)]
                .map(|(k, v)| export(&format!("TOW_GIT_{k}"), v)),
        );
    }
    // Only the first node's clone reports.
    let words = shell::join([&url, git.reference.as_deref().unwrap_or_default()]);
    let clone = format!("cd \"$to\" && clone {words} && exec >/dev/null");
    script += &for_each_copy(target, &Destination::Workdir(String::new()), &clone);
    let output = target.site.pool.run_once(caller, &script, timing::TRANSFER).await?;
    if output.has("kept") {
        caller.warn(format!(
            "a job had committed on no branch; that is kept as the branch {}",
            output.text("kept").trim()
        ));
    }
    let in_the_way = output.stderr.contains("would be overwritten");
    let output = output.or(|| {
        if in_the_way {
            return Error::new("the new commit would write over what a job changed")
                .hint("commit or `git stash` it with `tow exec`, or launch under another name");
        }
        Error::new(format!("cannot clone {url} on {}", target.site.name)).hint(
            "check `url` and `ref`. The login node needs its own access, or GIT_TOKEN set here for https; \
             no key is uploaded. Or clone it on this computer and pass --workdir",
        )
    })?;
    let result = output.text("result");
    let [kind, name, commit] = result.split_whitespace().collect::<Vec<_>>()[..] else {
        return Err(Error::new(format!("git gave no commit for {url}")).quoting(&output.stderr));
    };
    let chosen = match kind {
        "branch" => ("GIT_BRANCH", name),
        "tag" => ("GIT_TAG", name),
        _ => ("GIT_COMMIT_HASH", commit),
    };
    let assign = |(name, value): (&str, &str)| Assignment {
        name: name.into(),
        value: value.into(),
        secret: false,
    };
    synced.variables = [("GIT_URL", url.as_str()), chosen].map(assign).into();
    synced.git_commit = Some(commit.into());
    caller.waiting("");
    caller.note(format!("Cloned {url} at {name}."));
    Ok(())
}
