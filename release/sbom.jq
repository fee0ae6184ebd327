# Turns what `build-sbom` has gathered into CycloneDX 1.5.

def lines: split("\n") | map(select(. != ""));
def sha256($sum): [{alg: "SHA-256", content: $sum}];

# A line of the tree is DEPTH|NAME vVERSION (PATH)|LICENCE|. Older crates write "OR" as a slash.
def crate:
    split("|") as [$depth, $package, $licence]
    | ($package | split(" ")) as [$name, $v]
    | {depth: ($depth | tonumber), $name, version: $v[1:], licence: ($licence | gsub(" */ *"; " OR "))}
    | .purl = "pkg:cargo/\(.name)@\(.version | @uri)";

def component: {type: "library", "bom-ref": .purl, name, version, purl, licenses: [{expression: .licence}]};

# Each crate is a dependency of the last one that was a level above it.
def dependencies:
    reduce .[] as $crate ({path: [], needs: {}};
        .path = .path[:$crate.depth] + [$crate.purl]
        | .needs[$crate.purl] += []
        | if $crate.depth > 0 then .needs[.path[-2]] += [$crate.purl] else . end)
    | .needs | to_entries | map({ref: .key, dependsOn: (.value | unique)});

def debian_package:
    [lines[] | capture("^(?<key>[A-Za-z-]+): (?<value>.*)")] | from_entries
    | "pkg:deb/debian/\(.Package)@\(.Version | @uri)?arch=\(.Architecture)&distro=debian-12" as $purl
    | {type: "library", "bom-ref": $purl, name: .Package, version: .Version, purl: $purl,
       description: "In the image only. The RPM uses the node's own."};

($tree | lines | map(crate)) as $crates
| ($checksums | lines | map(split(" ") | {key: .[0], value: .[1]}) | from_entries) as $sums
| ([{type: "library", "bom-ref": "rust-std", name: "rust-std", version: $rust, licenses: [{expression: "MIT OR Apache-2.0"}]}]
   + ($packages | split("\n\n") | map(select(. != "") | debian_package))) as $others
| {
    bomFormat: "CycloneDX",
    specVersion: "1.5",
    version: 1,
    metadata: {
        component: ($crates[0] | component + {type: "application", hashes: sha256($sha256)}),
        properties: [{name: "cdx:rustc:sbom:target:triple", value: "\($arch)-unknown-linux-gnu"}]
    },
    components: (($crates[1:] | unique_by(.purl) | map(
        $sums["\(.name)@\(.version)"] as $sum | component + if $sum then {hashes: sha256($sum)} else {} end)) + $others),
    dependencies: ($crates | dependencies | .[0].dependsOn += ($others | map(."bom-ref")))
}
