//! The flags that choose nodes and ranks.

use crate::model::task::{Selection, dimensions};

type Dimensions = Vec<(String, u32)>;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Where")]
pub struct One {
    /// Within this group of nodes, which the task's `meshes` names
    #[arg(long, value_name = "NAME")]
    mesh: Option<String>,
    /// Only at these coordinates, such as host=1,gpu=3
    #[arg(long, value_name = "DIM=N,...", value_parser = dimensions)]
    point: Option<Dimensions>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Where")]
pub struct Many {
    /// On every node
    #[arg(long, conflicts_with_all = ["mesh", "num_nodes", "gpus"])]
    all: bool,
    #[command(flatten)]
    one: One,
    /// Several processes on each node, such as gpu=4, with the variables of torch.distributed
    #[arg(long, value_name = "DIM=N", value_parser = dimensions, conflicts_with_all = ["num_nodes", "gpus"])]
    per_host: Option<Dimensions>,
}

impl From<One> for Selection {
    fn from(one: One) -> Self {
        Self { mesh: one.mesh, point: one.point.unwrap_or_default(), ..Self::default() }
    }
}

impl From<Many> for Selection {
    fn from(many: Many) -> Self {
        Self { all: many.all, per_host: many.per_host.unwrap_or_default(), ..many.one.into() }
    }
}
