//! Runs the views' builders while the member leads the catalog.

use bucketry_storage::Node;
use bucketry_tasks::Backoff;
use bucketry_views::run_view_builders;

use crate::{Router, ViewFunction};

pub(super) fn spawn_builders(node: &Node, functions: Vec<ViewFunction>) {
    let (mut lead, alert) = (node.catalog_lead(), node.alerter("views"));
    let (dialer, address) = (node.dialer(), node.address().to_owned());
    node.tasks().spawn(async move {
        loop {
            let fence = *lead.borrow_and_update();
            let build = async {
                let Some(fence) = fence else { return };
                let mut backoff = Backoff::from_millis(10, 1000);
                loop {
                    match Router::over(dialer.clone(), vec![address.clone()]).await {
                        Ok(router) => {
                            run_view_builders(router, fence, functions.clone(), alert.clone()).await
                        }
                        Err(_) => backoff.pause().await,
                    }
                }
            };
            tokio::select! {
                biased;
                changed = lead.changed() => if changed.is_err() { return },
                () = build, if fence.is_some() => {}
            }
            alert(Vec::new());
        }
    });
}
