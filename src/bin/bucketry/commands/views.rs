//! `view`.

use anyhow::{Result, ensure};
use bucketry::{Router, Value, View, ViewStatus, Views};
use bucketry_formats::Schema;
use serde_json::json;

use super::{rows, spaces};
use crate::access::{ClusterAccess, given};
use crate::args::ViewCommand;
use crate::output::{self, Printer, busy, counted};

pub async fn run(command: ViewCommand, access: &ClusterAccess, printer: Printer) -> Result<()> {
    let router = access.connect().await?;
    let views = Views::new(&router);
    match command {
        ViewCommand::Create { name, from, key, fields } => {
            let view =
                key.into_iter().fold(View::new(&name, from), |view, (f, kind)| view.key(f, kind));
            views.create(given(view, fields, |view, fields| view.fields(fields))).await?;
            printer.done(format!("view {name} is declared; `bucketry view wait {name}` follows it"))
        }
        ViewCommand::Wait { name } => {
            with_progress(&views, &name, views.wait(&name)).await?;
            note_if_empty(&router, &views, &name).await.ok();
            printer.done(format!("view {name} is up to date"))
        }
        ViewCommand::Rebuild { name } => {
            with_progress(&views, &name, views.rebuild(&name)).await?;
            printer.done(format!("rebuilt view {name}"))
        }
        ViewCommand::Status { name } => status(&views, name, printer).await,
        ViewCommand::Get { name, key } => {
            let key = spaces::key(&key, &views.key_fields(&name).await?)?;
            let found = views.get::<Value>(&name, key).await?.into_iter().map(Ok);
            rows::print_all(futures::stream::iter(found), &schema(&router, &views, &name).await?)
                .await
        }
        ViewCommand::Export { name } => {
            rows::print_all(views.scan(&name), &schema(&router, &views, &name).await?).await
        }
        ViewCommand::Verify { name, repair } => verify(&views, &name, repair, printer).await,
        ViewCommand::Drop { name } => {
            views.drop(&name).await?;
            printer.done(format!("dropped view {name}"))
        }
    }
}

/// A view's rows are spelled as those of its base space are.
async fn schema(router: &Router, views: &Views, name: &str) -> Result<Schema> {
    let Some(view) = views.status().await?.into_iter().find(|view| view.name == name) else {
        return Ok(Schema::default());
    };
    Ok(spaces::schema(&router.space(view.base).declaration().await?))
}

/// Rows that lack the key are left out, so a misspelt field makes a view that is sound but empty.
async fn note_if_empty(router: &Router, views: &Views, name: &str) -> Result<()> {
    let view = views.status().await?.into_iter().rfind(|view| view.name == name);
    if let Some(ViewStatus { base, rows_written: 0, .. }) = view
        && router.space(&base).count().await? > 0
    {
        output::note(format!("no row of {base} is in view {name}; check the fields of its key"));
    }
    Ok(())
}

async fn with_progress(
    views: &Views,
    name: &str,
    work: impl Future<Output = bucketry::Result<()>>,
) -> Result<()> {
    let bar = output::count_bar("scanning buckets");
    let watch = async {
        while !bar.is_hidden() {
            let all = views.status().await.unwrap_or_default();
            if let Some(view) = all.iter().rfind(|view| view.name == name) {
                bar.set_length(view.bucket_count.into());
                bar.set_position(view.buckets_scanned.into());
                bar.set_message(view.problem.clone().unwrap_or_default());
            }
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = work => Ok(outcome?),
        () = watch => Ok(()),
    }
}

async fn status(views: &Views, name: Option<String>, printer: Printer) -> Result<()> {
    let mut all = views.status().await?;
    if let Some(name) = name {
        all.retain(|view| view.name == name);
        if all.is_empty() {
            // This call is made for its error, which suggests the known names.
            views.key_fields(&name).await?;
        }
    }
    let row = |view: &ViewStatus| {
        let lag = view.replicasets.iter().map(|replicaset| replicaset.lag_ms).max();
        [
            view.name.clone(),
            view.base.clone(),
            view.version.to_string(),
            view.state.to_string(),
            format!("{}/{}", view.buckets_scanned, view.bucket_count),
            lag.map_or_else(|| "?".to_owned(), |lag| format!("{lag} ms")),
            view.problem.clone().unwrap_or_default(),
        ]
    };
    let headings = ["VIEW", "FROM", ">VERSION", "STATE", ">SCANNED", ">LAG", "PROBLEM"];
    printer.result(&all, output::table(headings, all.iter().map(row)))
}

async fn verify(views: &Views, name: &str, repair: bool, printer: Printer) -> Result<()> {
    let found = busy("verifying", views.verify(name)).await?;
    let repaired = repair && !found.is_ok();
    if repaired {
        with_progress(views, name, views.rebuild(name)).await?;
    }
    let (missing, wrong, ghosts) = (found.missing, found.wrong, found.ghosts);
    let rows = counted(found.rows, "row");
    let mut lines = vec![format!("{rows}: {missing} missing, {wrong} wrong, {ghosts} ghosts")];
    lines.extend(found.examples.iter().cloned());
    lines.extend(repaired.then(|| "repaired".to_owned()));
    let mut json = json!(found);
    (json["ok"], json["repaired"]) = ((found.is_ok() || repaired).into(), repaired.into());
    output::unless_closed(printer.result(&json, lines.join("\n")))?;
    ensure!(
        found.is_ok() || repaired,
        "view {name} differs from its base; `bucketry view verify {name} --repair` mends it"
    );
    Ok(())
}
