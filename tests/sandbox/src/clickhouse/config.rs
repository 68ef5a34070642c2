//! The XML files of a server.

use std::path::Path;

use super::ClickHouseBuilder;
use crate::process::write;

/// The embedded build differs from a real server in the profile's settings, so they are put back.
const USERS: &str = "
<profiles><default>
  <mutations_sync>0</mutations_sync>
  <allow_distributed_ddl>1</allow_distributed_ddl>
  <allow_introspection_functions>0</allow_introspection_functions>
</default></profiles>
<quotas><default/></quotas>
<users><default>
  <password/>
  <networks><ip>127.0.0.0/8</ip></networks>
  <profile>default</profile>
  <quota>default</quota>
  <access_management>1</access_management>
  <named_collection_control>1</named_collection_control>
</default></users>";

pub(super) fn write_files(folder: &Path, options: &ClickHouseBuilder) {
    let config = format!(
        "<path>{folder}/data/</path>
         <user_files_path>{folder}/</user_files_path>
         <users_config>{folder}/users.xml</users_config>
         <default_profile>default</default_profile>
         <listen_host>127.0.0.1</listen_host>
         <http_port>{http_port}</http_port>
         <tcp_port>{tcp_port}</tcp_port>
         <logger><level>warning</level><console>1</console></logger>
         <query_log><database>system</database><table>query_log</table></query_log>",
        folder = folder.display(),
        http_port = options.http_port.number,
        tcp_port = options.tcp_port.number,
    );
    write_with_overrides(folder, "config", &config, &options.config_xml);
    write_with_overrides(folder, "users", USERS, &options.users_xml);
}

/// ClickHouse merges `NAME.d/*.xml` into `NAME.xml`, in the order of their names.
fn write_with_overrides(folder: &Path, name: &str, base: &str, overrides: &[String]) {
    let document = |elements: &str| format!("<clickhouse>{elements}</clickhouse>\n");
    write(&folder.join(format!("{name}.xml")), &document(base));
    for (index, elements) in overrides.iter().enumerate() {
        write(&folder.join(format!("{name}.d/{index:03}.xml")), &document(elements));
    }
}

pub(super) fn user(name: &str, password: &str, grants: &[&str]) -> String {
    let grants: String =
        (grants.iter()).map(|grant| format!("<query><![CDATA[GRANT {grant}]]></query>")).collect();
    format!(
        "<users><{name}>
           <password><![CDATA[{password}]]></password>
           <networks><ip>127.0.0.0/8</ip></networks>
           <profile>default</profile>
           <grants>{grants}</grants>
         </{name}></users>"
    )
}

pub(super) fn cluster(name: &str, shards: &[ClickHouseBuilder]) -> String {
    let shards: String = (shards.iter().map(ClickHouseBuilder::tcp_port))
        .map(|port| format!("<shard><replica><host>127.0.0.1</host><port>{port}</port></replica></shard>"))
        .collect();
    format!("<remote_servers><{name}>{shards}</{name}></remote_servers>")
}
