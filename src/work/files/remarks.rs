//! What a user should hear the first time that a tree is sent.

use super::tree::Tree;
use crate::base::caller::Caller;
use crate::base::text;

/// This many files get a warning: shared storage is slow to make them, and quotas count them.
const MANY_FILES: usize = 20_000;
const MOST_NAMED: usize = 10;

pub enum Remark {
    Note(String),
    Warning(String),
}

impl Remark {
    pub fn tell(self, caller: &Caller) {
        match self {
            Self::Note(words) => caller.note(words),
            Self::Warning(words) => caller.warn(words),
        }
    }
}

pub fn about(tree: &Tree) -> Vec<Remark> {
    let (root, mut remarks) = (tree.root.display(), Vec::new());
    let mut names: Vec<_> = tree.left_out.iter().filter(|name| *name != "__pycache__").collect();
    names.sort();
    if !names.is_empty() {
        let shown = names.iter().take(MOST_NAMED).map(|name| text::printable_line(name) + "/");
        let more = names.len().checked_sub(MOST_NAMED).filter(|more| *more > 0);
        let list = text::list(shown.chain(more.map(|more| format!("{more} more"))));
        remarks.push(Remark::Note(format!("Ignore rules leave out of {root}: {list}")));
    }
    let is_environment = |item: &&super::tree::Item| {
        item.path.ends_with("pyvenv.cfg") || (item.is_dir && item.path.ends_with(".venv"))
    };
    if let Some(item) = tree.items.iter().find(is_environment) {
        let path = if item.is_dir { &item.path } else { item.path.parent().unwrap_or(&item.path) };
        remarks.push(Remark::Warning(format!(
            "{} is a virtual environment, which works only on this computer; list it in .skyignore or .gitignore, and make one in `setup`",
            tree.root.join(path).display()
        )));
    }
    if tree.items.len() > MANY_FILES {
        remarks.push(Remark::Warning(format!(
            "{root} has {} files and directories; list what the job does not need in .skyignore",
            tree.items.len() - 1
        )));
    }
    remarks
}
