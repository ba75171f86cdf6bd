//! Adds a version of a view to the catalog, where the supervisor finds it.

use bucketry_core::Result;
use bucketry_core::config::ViewRecipe;
use bucketry_feed::log_ends::latest_config;
use bucketry_router::Router;
use bucketry_rpc::messages::Edit;

use crate::mapper;

/// Unless `rebuild` is set, it adds none to a view that has this recipe already.
pub async fn create_version(
    router: &Router,
    name: &str,
    recipe: &ViewRecipe,
    rebuild: bool,
) -> Result<()> {
    let space = mapper::space_for(&*latest_config(router).await?, name, recipe)?;
    let edit = Edit::CreateView { name: name.to_owned(), recipe: recipe.clone(), space, rebuild };
    router.inner().edit(edit, router.deadline()).await.map(drop)
}
